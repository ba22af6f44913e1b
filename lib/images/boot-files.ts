import { link, lstat, mkdir, mkdtemp, readFile, realpath, rm, rmdir, writeFile } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { checkChoice, checkInteger, checkOptions, checkText, wrongType } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, rethrow, unless, VmforkError } from '../base/errors.js';
import { programPath } from '../base/programs.js';
import { findTool } from '../base/run-tool.js';
import { throwIfAborted, type WaitOptions } from '../base/waiting.js';
import { selectDrivers } from './drivers.js';
import { makeRootFileSystem, rootTools } from './ext4.js';
import { addConfig, type ImageConfig } from './image-config.js';
import { guestInitrd } from './initrd.js';
import { findHostKernel, openKernel } from './kernel-source.js';
import { pull } from './pull.js';
import { identifyRootSource, type RootSource, readRoot } from './root-source.js';
import { Workspace } from './workspace.js';

export type RootKind = 'pmem' | 'block';

export interface BuildProgress {
  step: 'kernel' | 'pull' | 'unpack' | 'filesystem';
  message: string;
}

export interface BootFilesOptions extends WaitOptions {
  /** A directory, a tar, a `docker save` or OCI archive, an OCI layout, or a registry reference. */
  from: string;
  /** Where the files go. It is made if need be. */
  dir: string;
  /** A vmlinux, a vmlinuz or a Debian kernel package. Default: the host's. */
  kernel?: string;
  /** The kernel's module directory, if it is not beside the kernel. */
  modules?: string;
  /** The guest's init, a static executable. Default: vmfork's agent. */
  agent?: string;
  /** The device for the root. Default: pmem if the kernel supports DAX. */
  root?: RootKind;
  /** Refuses an image that unpacks to more. Default: 32768. */
  maxRootMiB?: number;
  onProgress?: (progress: BuildProgress) => void;
}

export interface BootFiles {
  kernel: string;
  initrd: string;
  root: string;
  /** Attach `root` read-only, as the first device of this kind. */
  rootKind: RootKind;
  bootArgs: string;
  config: ImageConfig;
}

const fileNames = { kernel: 'vmlinux', initrd: 'initrd.cpio', root: 'root.ext4' } as const;

const commonBootArgs: readonly string[] = [
  'console=ttyS0 8250.nr_uarts=1 quiet',
  // Firecracker exits when its guest reboots through the keyboard controller.
  'reboot=k panic=-1',
  // Probes, self-tests and buffers for hardware that a microVM lacks.
  'i8042.noaux i8042.nokbd no_timer_check cryptomgr.notests swiotlb=noforce',
];

const rootBootArgs: Readonly<Record<RootKind, string>> = {
  pmem: 'vmfork.root=/dev/pmem0 vmfork.rootfstype=ext4 vmfork.rootflags=dax',
  block: 'vmfork.root=/dev/vda vmfork.rootfstype=ext4',
};

/** The same root file boots from either kind of device. */
export function bootArgsFor(rootKind: RootKind): string {
  return [...commonBootArgs, rootBootArgs[rootKind]].join(' ');
}

/** Builds the kernel, initrd and read-only root of a sandbox. A failure leaves nothing behind. */
export async function prepareBootFiles(options: BootFilesOptions): Promise<BootFiles> {
  checkBootFilesOptions(options);
  throwIfAborted(options.signal);
  return prepare(options).catch(rethrow);
}

function checkBootFilesOptions(options: BootFilesOptions): void {
  const paths = ['kernel', 'modules', 'agent'] as const;
  checkOptions('options', options, ['from', 'dir', ...paths, 'root', 'maxRootMiB', 'signal', 'onProgress']);
  checkText('from', options.from);
  checkText('dir', options.dir);
  for (const name of paths) if (options[name] !== undefined) checkText(name, options[name]);
  if (options.root !== undefined) checkChoice('root', options.root, ['pmem', 'block']);
  if (options.maxRootMiB !== undefined) checkInteger('maxRootMiB', options.maxRootMiB, 1, 2 ** 22);
  if (options.onProgress !== undefined && typeof options.onProgress !== 'function') {
    throw wrongType('onProgress', 'a function', options.onProgress);
  }
}

async function prepare(options: BootFilesOptions): Promise<BootFiles> {
  const dir = resolve(options.dir);
  const source = await identifyRootSource(options.from);
  await checkDestination(dir, source);
  for (const tool of rootTools) await findTool(tool);

  const firstMade = await mkdir(dir, { recursive: true });
  try {
    const workspace = new Workspace(await mkdtemp(join(dir, '.building-')), options.signal);
    try {
      const rootKind = await buildKernelAndInitrd(options, workspace);
      const config = await buildRoot(options, source, workspace);
      await publish(workspace, dir);
      return {
        kernel: join(dir, fileNames.kernel),
        initrd: join(dir, fileNames.initrd),
        root: join(dir, fileNames.root),
        rootKind,
        bootArgs: bootArgsFor(rootKind),
        config,
      };
    } finally {
      await workspace.remove();
    }
  } catch (error) {
    // rmdir spares whatever another build has put there meanwhile.
    for (let made = dir; firstMade && made.startsWith(firstMade); made = dirname(made)) {
      await rmdir(made).catch(unless('ENOTEMPTY', 'ENOENT')).catch(reporting("removing a build's directory"));
    }
    throw error;
  }
}

async function checkDestination(dir: string, { kind, location }: RootSource): Promise<void> {
  if (kind === 'directory' && join(await futureRealPath(dir), '/').startsWith(join(location, '/'))) {
    throw new RangeError(`dir must lie outside the directory that the image is built from, ${location}.`);
  }
  for (const path of Object.values(fileNames).map((name) => join(dir, name))) {
    if (!(await lstat(path).catch(unless('ENOENT', 'ENOTDIR')))) continue;
    // A snapshot that was taken on the old root would be corrupted by a new one.
    throw new VmforkError('ALREADY_EXISTS', `${path} already exists. Remove it, or use another dir.`, {
      path,
    });
  }
}

async function futureRealPath(path: string): Promise<string> {
  return realpath(path).catch(async (error: unknown) => {
    if (!hasCode(error, 'ENOENT')) throw error;
    return join(await futureRealPath(dirname(path)), basename(path));
  });
}

async function buildKernelAndInitrd(options: BootFilesOptions, workspace: Workspace): Promise<RootKind> {
  const agent = await readAgent(options.agent);
  const path = options.kernel ?? (await findHostKernel());
  options.onProgress?.({ step: 'kernel', message: `Reading the kernel ${path}` });
  const kernel = await openKernel(path, options.modules, workspace);
  const { modules, supportsDax } = await selectDrivers(kernel, workspace.signal);
  if (options.root === 'pmem' && !supportsDax) {
    const message = `${path} cannot mount a root from pmem: it needs CONFIG_VIRTIO_PMEM, CONFIG_BLK_DEV_PMEM and CONFIG_FS_DAX. Use root: 'block'.`;
    throw new VmforkError('UNSUPPORTED', message);
  }
  await writeFile(join(workspace.dir, fileNames.kernel), kernel.elf);
  await writeFile(join(workspace.dir, fileNames.initrd), guestInitrd(agent, modules));
  return options.root ?? (supportsDax ? 'pmem' : 'block');
}

async function readAgent(path: string | undefined): Promise<Buffer> {
  return readFile(path ?? programPath('vmfork-agent')).catch((cause: unknown) => {
    if (path !== undefined || !hasCode(cause, 'ENOENT')) throw cause;
    throw new VmforkError('NOT_BUILT', "vmfork's guest agent is not built. Run npm rebuild vmfork.", {
      cause,
    });
  });
}

async function buildRoot(
  options: BootFilesOptions,
  source: RootSource,
  workspace: Workspace,
): Promise<ImageConfig> {
  const { from, maxRootMiB = 32_768, onProgress } = options;
  if (source.kind === 'registry') {
    onProgress?.({ step: 'pull', message: `Pulling ${from}` });
    source = { kind: 'directory', location: await pull(source.location, workspace, { maxMiB: maxRootMiB }) };
  }
  onProgress?.({ step: 'unpack', message: `Unpacking ${from}` });
  const { tree, config } = await readRoot(source, from, workspace, maxRootMiB);
  await addConfig(tree, config, workspace);
  onProgress?.({ step: 'filesystem', message: 'Making the root file system' });
  await makeRootFileSystem(tree, join(workspace.dir, fileNames.root), workspace);
  return config;
}

/** Links, unlike renames, fail if another build got there first. */
async function publish(workspace: Workspace, dir: string): Promise<void> {
  const published: string[] = [];
  try {
    for (const name of Object.values(fileNames)) {
      await link(join(workspace.dir, name), join(dir, name));
      published.push(join(dir, name));
    }
  } catch (error) {
    for (const path of published) await rm(path);
    throw error;
  }
}
