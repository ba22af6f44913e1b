// What is the same for a root in one file and a root in layers.
import { checkChoice, checkInteger, checkText, outOfRange, wrongType } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import type { WaitOptions } from '../base/waiting.js';
import type { BuildCache } from './cache.js';
import { type DefaultKernel, findDefaultKernel, findHostKernel } from './default-kernel.js';
import { addConfig } from './image-config.js';
import { type KernelFiles, makeKernelFiles } from './kernel-files.js';
import { Layers } from './layers.js';
import { pull } from './pull.js';
import { type RootKind, rootBootArgs } from './root-devices.js';
import { type RootContents, type RootSource, readRoot } from './root-source.js';
import { addVolumes } from './volumes.js';
import type { Workspace } from './workspace.js';

export interface BuildProgress {
  step: 'kernel' | 'pull' | 'unpack' | 'filesystem';
  message: string;
}

export interface SourceOptions extends WaitOptions {
  /** A directory, a tar, a `docker save` or OCI archive, an OCI layout, or a registry reference. */
  from: string;
  /** Chooses one of the images in an archive or layout, such as 'python:3.12'. */
  tag?: string;
  /** A vmlinux, a vmlinuz or a Debian kernel package. Default: the one that `vmfork setup` installed, or the host's. */
  kernel?: string;
  /** The kernel's module directory, if it is not beside the kernel. */
  modules?: string;
  /** More modules for the guest to load, such as 'fuse'. Their dependencies come with them. */
  extraModules?: string[];
  /** The guest's init, a static executable. Default: vmfork's agent. */
  agent?: string;
  /** The device for the root. Default: pmem if the kernel supports DAX. */
  root?: RootKind;
  /** Refuses an image that unpacks to more. Default: 32768. */
  maxRootMiB?: number;
  onProgress?: (progress: BuildProgress) => void;
}

const commonBootArgs: readonly string[] = [
  'console=ttyS0 8250.nr_uarts=1 quiet',
  // Firecracker exits when its guest reboots through the keyboard controller.
  'reboot=k panic=-1',
  // Probes, self-tests and buffers for hardware that a microVM lacks.
  'i8042.noaux i8042.nokbd no_timer_check cryptomgr.notests swiotlb=noforce',
];

/** The same file systems boot from either kind of device. */
export function bootArgsFor(...kinds: RootKind[]): string {
  return [...commonBootArgs, rootBootArgs(kinds)].join(' ');
}

export function checkSourceOptions(options: SourceOptions): void {
  checkText('from', options.from);
  for (const name of ['tag', 'kernel', 'modules', 'agent'] as const) {
    if (options[name] !== undefined) checkText(name, options[name]);
  }
  if (options.extraModules !== undefined) checkModuleNames(options.extraModules);
  if (options.root !== undefined) checkChoice('root', options.root, ['pmem', 'block']);
  if (options.maxRootMiB !== undefined) checkInteger('maxRootMiB', options.maxRootMiB, 1, 2 ** 22);
  if (options.onProgress !== undefined && typeof options.onProgress !== 'function') {
    throw wrongType('onProgress', 'a function', options.onProgress);
  }
}

function checkModuleNames(names: unknown): void {
  if (!Array.isArray(names)) throw wrongType('extraModules', 'an array of names', names);
  for (const [index, name] of names.entries()) {
    if (/^[\w-]+$/.test(checkText(`extraModules[${index}]`, name))) continue;
    throw outOfRange(`extraModules[${index}]`, "a module's name, such as 'fuse'", name);
  }
}

export async function prepareKernel(
  options: SourceOptions,
  workspace: Workspace,
  cache?: BuildCache,
): Promise<KernelFiles> {
  let [kernel, found]: [string | undefined, DefaultKernel | undefined] = [options.kernel, undefined];
  if (kernel === undefined) {
    // The installed kernel has no modules, so those that are named are the host's.
    found = await (options.modules === undefined ? findDefaultKernel() : findHostKernel());
    kernel = found.path;
  }
  options.onProgress?.({ step: 'kernel', message: `Reading the kernel ${kernel}` });
  const files = await makeKernelFiles({ ...options, kernel, found }, workspace, cache);
  if (options.root !== 'pmem' || files.supportsDax) return files;
  const message = `${kernel} cannot mount a root from pmem: it needs CONFIG_VIRTIO_PMEM, CONFIG_BLK_DEV_PMEM and CONFIG_FS_DAX. Use root: 'block'.`;
  throw new VmforkError('UNSUPPORTED', message);
}

/** Does all but the last step, which it announces. */
export async function prepareContents(
  options: SourceOptions,
  source: RootSource,
  workspace: Workspace,
  cache?: BuildCache,
): Promise<RootContents> {
  const contents = await readContents(options, source, workspace, cache);
  addVolumes(contents.tree, contents.volumes);
  await addConfig(contents.tree, contents.config, workspace);
  options.onProgress?.({ step: 'filesystem', message: 'Making the root file system' });
  return contents;
}

/** The source's own files, with nothing added. */
export async function readContents(
  { from, tag, maxRootMiB: maxMiB = 32_768, onProgress }: SourceOptions,
  source: RootSource,
  workspace: Workspace,
  cache?: BuildCache,
): Promise<RootContents> {
  const layers = new Layers(workspace, cache);
  if (source.kind === 'registry') {
    if (tag !== undefined) {
      throw new TypeError(
        'tag chooses an image in an archive or layout. For a registry, put the tag in from.',
      );
    }
    onProgress?.({ step: 'pull', message: `Pulling ${from}` });
    const options = { maxMiB, isKnown: cache && ((diffId: string) => layers.has(diffId)) };
    // Known layers are read during the download, which has to be repeated if one of them is damaged.
    let location = await pull(source.location, workspace, options);
    if (!(await layers.areSound())) location = await pull(source.location, workspace, options);
    source = { kind: 'directory', location };
  }
  onProgress?.({ step: 'unpack', message: `Unpacking ${from}` });
  return readRoot(source, { label: from, tag, maxMiB, layers, workspace });
}
