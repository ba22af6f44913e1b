import { checkInteger, checkText } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import type { Json, Metadata, Snapshot } from '../index.js';
import { checkEnvs, checkPositions, optionalText, type StreamPositions } from './agent/settings.js';
import { checkSettings, type SandboxSettings } from './options.js';
import { checkService, type Service } from './service-options.js';

/** What a sandbox's snapshots carry for whoever takes the guest on next. */
export interface Label {
  /** The VM whose hostname and machine id the guest has. */
  owner?: string;
  envs: Record<string, string>;
  /** Only those that were chosen, so that the rest follow the defaults. */
  settings: Partial<SandboxSettings>;
  positions: StreamPositions;
  /** The same in all that descends from one build. */
  image?: string;
  servicePid?: number;
  recipe?: Recipe;
}

/** What it takes to boot an image's drives again. */
export interface Recipe {
  bootArgs: string;
  mounts: { device: string; at: string }[];
  service?: Service;
  /** What the set-up left that another boot would lose. */
  volatile?: string;
}

const format = 1;

export function hasLabel(labels: Metadata | undefined): boolean {
  return labels?.sandbox !== undefined;
}

export function toLabels(label: Label): Metadata {
  return { sandbox: { format, ...label } as unknown as Json };
}

/** `subject` names the VM or snapshot in an error. An archive can hold anything here. */
export function readLabel(labels: Metadata | undefined, subject: string): Label {
  if (!hasLabel(labels)) {
    const message = `${subject} is not a sandbox. Make an image with buildImage, or use it through Host and Vm.`;
    throw new VmforkError('INCOMPATIBLE', message);
  }
  try {
    const stored = labels?.sandbox as unknown as Label & { format: unknown };
    if (stored.format !== format) throw new RangeError(`Its format is not ${format}.`);
    return {
      owner: optionalText('owner', stored.owner),
      envs: checkEnvs(stored.envs),
      settings: checkSettings(stored.settings),
      positions: checkPositions(stored.positions),
      image: optionalText('image', stored.image),
      servicePid: stored.servicePid && checkInteger('servicePid', stored.servicePid, 1, 2 ** 31 - 1),
      recipe: stored.recipe && checkRecipe(stored.recipe),
    };
  } catch (cause) {
    const message = `${subject} is a sandbox that this vmfork cannot read. Upgrade vmfork, or build the image again. ${(cause as Error).message}`;
    throw new VmforkError('INCOMPATIBLE', message, { cause });
  }
}

function checkRecipe({ bootArgs, mounts, service, volatile }: Recipe): Recipe {
  return {
    bootArgs: checkText('bootArgs', bootArgs),
    mounts: mounts.map(({ device, at }) => ({
      device: checkText('device', device),
      at: checkText('at', at),
    })),
    service: service && checkService(service),
    volatile: optionalText('volatile', volatile),
  };
}

export function labelsOf(snapshot: Snapshot): Metadata | undefined {
  return (snapshot.state.machine as { labels?: Metadata } | null)?.labels;
}

/** Throws unless the snapshot is a sandbox's. */
export function labelOf(snapshot: Snapshot): Label {
  return readLabel(labelsOf(snapshot), `The snapshot ${JSON.stringify(snapshot.name ?? snapshot.id)}`);
}
