import { VmforkError } from '../../base/errors.js';
import type { WaitOptions } from '../../base/waiting.js';
import type { FillOptions, MemoryMode } from '../../memory/index.js';
import type { Supervisor } from '../supervisor.js';

export interface LaunchOptions extends FillOptions, WaitOptions {
  /** Default: `shared` where it works and pays, and else `lazy` where that works. */
  memory?: MemoryMode | 'auto';
}

export interface MemoryChoice {
  memory: MemoryMode;
  /** Why `auto` did not give what it would have. */
  fallback: string | undefined;
  whyNotLive: string | undefined;
}

/** Who else could use the pages of the VMs that start. */
export interface Company {
  /** How many start together. */
  siblings: number;
  /** Whether others run from that image or its ancestors, or are likely to. */
  hasRelatives: boolean;
  /** Why this image cannot be shared, if so. */
  whyNotShared?: string;
}

export const alone: Company = { siblings: 1, hasRelatives: false };
export const mappedReason = "Its memory is 'mapped', which cannot be frozen.";

export async function chooseMemory(
  supervisor: Supervisor,
  { memory: wanted = 'auto', fillBytes, signal }: LaunchOptions,
  company: Company = alone,
): Promise<MemoryChoice> {
  if (wanted === 'mapped') return { memory: wanted, fallback: undefined, whyNotLive: mappedReason };
  const { whyNotLazy, whyNotLive, whyNotShared = company.whyNotShared } = await supervisor.abilities(signal);
  if (whyNotLazy && wanted !== 'auto') throw whyNotLazy;
  if (whyNotLazy) return { memory: 'mapped', fallback: whyNotLazy.message, whyNotLive: whyNotLazy.message };
  // A lone VM would hold twice what it reads and then writes. A fill size asks for private pages.
  const pays = (company.siblings > 1 || company.hasRelatives) && fillBytes === undefined;
  const lazy = { memory: 'lazy', fallback: undefined, whyNotLive } as const;
  if (wanted === 'lazy' || (wanted === 'auto' && !pays)) return lazy;
  return whyNotShared ? unshared(lazy, wanted, whyNotShared) : { ...lazy, memory: 'shared' };
}

/** The choice after sharing has failed. Only `auto` falls back. */
export function unshared(choice: MemoryChoice, wanted: LaunchOptions['memory'], why: string): MemoryChoice {
  const fallback = `Memory cannot be shared. ${why}`;
  if (wanted !== 'shared') return { ...choice, memory: 'lazy', fallback };
  throw new VmforkError('SHARING_UNAVAILABLE', `${fallback} Use memory 'auto' or 'lazy'.`);
}
