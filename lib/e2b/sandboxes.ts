import { z } from 'zod';
import { hasCode } from '../base/errors.js';
import type { DaemonClient, ResultOf } from '../daemon/client.js';
import { ApiError } from './context.js';

export type Vm = ResultOf<'getVm'>;
export type RunningVm = ResultOf<'fork'>['vms'][number];

const texts = z.array(z.string()).optional();
const rules = z.object({
  allowInternetAccess: z.boolean().optional(),
  ...{ allowOut: texts, denyOut: texts, dnsServers: texts },
});
const notes = z.object({
  templateID: z.string(),
  alias: z.string().optional(),
  user: z.string().optional(),
  cwd: z.string().optional(),
  isPublic: z.boolean(),
  maskRequestHost: z.string().optional(),
});

/** The annotation `e2b`, which never changes. */
export type Notes = z.infer<typeof notes>;
/** The annotation `e2bNetwork`: the rules as the client gave them. */
export type Rules = z.infer<typeof rules>;

/** Nobody asked for the ports of a sandbox that was started some other way to be public. */
const foreign: Notes = { templateID: 'vmfork', isPublic: false };
const maxRemembered = 16_384;

export const idPattern = 'vm-[0-9a-f]{16}';
const exactId = new RegExp(`^${idPattern}$`);

export class MissingSandbox extends ApiError {
  constructor(id: string) {
    // The SDKs look for "was not found".
    super(
      404,
      `The sandbox ${id.slice(0, 64)} was not found. It has ended or is paused, or the id is wrong.`,
    );
  }
}

/** Finds sandboxes by their exact ids, and remembers their notes, so that a command costs no look-up. */
export class Sandboxes {
  readonly #daemon: DaemonClient;
  readonly #notes = new Map<string, Notes>();

  constructor(daemon: DaemonClient) {
    this.#daemon = daemon;
  }

  /** One that is running or paused. */
  async get(id: string, signal: AbortSignal): Promise<Vm> {
    if (!exactId.test(id)) throw new MissingSandbox(id);
    const vm = await this.#daemon.call('getVm', { vm: id }, { signal }).catch((error) => {
      throw hasCode(error, 'NOT_FOUND') ? new MissingSandbox(id) : error;
    });
    if (vm.id !== id || !isSandbox(vm)) throw new MissingSandbox(id);
    this.remember(vm);
    return vm;
  }

  async list(signal?: AbortSignal): Promise<Vm[]> {
    return (await this.#daemon.call('listVms', {}, { signal })).filter(isSandbox);
  }

  /** The sandbox may have ended since. */
  async notes(id: string, signal: AbortSignal): Promise<Notes> {
    return this.#notes.get(id) ?? notesOf(await this.get(id, signal));
  }

  remember(vm: Vm | RunningVm): void {
    this.#notes.set(vm.id, notesOf(vm));
    if (this.#notes.size > maxRemembered) this.forget(this.#notes.keys().next().value as string);
  }

  forget(id: string): void {
    this.#notes.delete(id);
  }
}

export function notesOf({ annotations }: Vm | RunningVm): Notes {
  return notes.safeParse(annotations?.e2b).data ?? foreign;
}

export function rulesOf({ annotations }: Vm): Rules {
  return rules.safeParse(annotations?.e2bNetwork).data ?? {};
}

/** One that the daemon's end suspended wakes by itself, so its client need not know. */
export function isPaused({ state, interrupted }: Vm): boolean {
  return state === 'suspended' && !interrupted;
}

function isSandbox({ state, sandbox }: Vm): boolean {
  return (state === 'running' || state === 'suspended') && sandbox !== false;
}
