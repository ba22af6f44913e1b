import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { rethrow } from '../base/errors.js';
import {
  affordableKinds,
  type BootFiles,
  type ImageConfig,
  type LayeredFiles,
  type LayeredOptions,
  prepareLayeredFiles,
  rootBootArgs,
} from '../images/index.js';
import type { DriveOptions } from '../index.js';
import { StoreBuildCache } from './build-cache.js';
import { type BuildImageOptions, defaultMemoryMiB, rootOptionNames } from './build-options.js';

/** What boots an image, with its root as drives that must be attached before any other. */
export interface PreparedRoot {
  kernel: string;
  initrd: string;
  bootArgs: string;
  drives: DriveOptions[];
  config: ImageConfig | undefined;
}

/** Firecracker has an interrupt for so many virtio devices. */
const maxDevices = 17;
/** vsock, entropy, the network, the balloon and the writable disk. */
const reservedDevices = 5;
/** Each device slows every start and fork, so a root takes fewer than there is room for. */
const usualRootDevices = 6;

/** Images that differ in their other devices get the same root, unless one has many drives of its own. */
function maxRootDevices(ownDrives: number): number {
  return Math.min(usualRootDevices, maxDevices - reservedDevices - ownDrives);
}

/** `dir` is a scratch directory of the store. Its files are needed until the VM has booted. */
export async function prepareRoot(
  storeDir: string,
  dir: string,
  options: BuildImageOptions,
  runStep?: LayeredOptions['runStep'],
): Promise<PreparedRoot> {
  const { from, memoryMiB = defaultMemoryMiB, onProgress, signal } = options;
  if (typeof from !== 'string') return fromBootFiles(from, memoryMiB);
  const files = await prepareLayeredFiles({
    ...Object.fromEntries(rootOptionNames.map((name) => [name, options[name]])),
    ...{ from, memoryMiB, runStep, onProgress, signal },
    dir: join(dir, 'image'),
    cache: new StoreBuildCache(storeDir, dir),
    maxDevices: maxRootDevices(options.drives?.length ?? 0),
  });
  return fromLayeredFiles(files);
}

export function fromLayeredFiles({ root, ...files }: LayeredFiles): PreparedRoot {
  const drives = root.map(({ path, id, kind }, depth) => ({
    id: depth === 0 ? 'root' : `layer${depth}`,
    path,
    kind,
    readOnly: true,
    sharedAs: id,
  }));
  return { ...files, drives };
}

/** These were made with no guest's memory in mind, and they stay the user's to change. */
async function fromBootFiles(files: BootFiles, memoryMiB: number): Promise<PreparedRoot> {
  const { kernel, initrd, root: path, rootKind, config } = files;
  const { size } = await stat(path).catch(rethrow);
  const [kind = rootKind] = rootKind === 'pmem' ? affordableKinds([size], memoryMiB) : [];
  // The agent takes the last value of each argument.
  const bootArgs = kind === rootKind ? files.bootArgs : `${files.bootArgs} ${rootBootArgs([kind])}`;
  return {
    kernel,
    initrd,
    bootArgs,
    config,
    drives: [{ id: 'root', path, kind, readOnly: true, copy: true }],
  };
}
