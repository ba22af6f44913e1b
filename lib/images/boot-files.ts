import { link, lstat, mkdir, mkdtemp, rm, rmdir } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { checkOptions, checkText } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { rethrow, unless, VmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import {
  bootArgsFor,
  checkSourceOptions,
  prepareContents,
  prepareKernel,
  type SourceOptions,
} from './build-steps.js';
import { writeFileSystem } from './ext4-writer.js';
import type { ImageConfig } from './image-config.js';
import type { RootKind } from './root-devices.js';
import { identifyRootSource } from './root-source.js';
import { Workspace } from './workspace.js';

export interface BootFilesOptions extends SourceOptions {
  /** Where the files go. It is made if need be. */
  dir: string;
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
type Paths = Record<keyof typeof fileNames, string>;

/** Builds the kernel, initrd and read-only root of a sandbox. A failure leaves nothing behind. */
export async function prepareBootFiles(options: BootFilesOptions): Promise<BootFiles> {
  checkOptions('options', options, [
    ...(['from', 'tag', 'dir', 'kernel', 'modules', 'extraModules', 'agent'] as const),
    ...(['root', 'maxRootMiB', 'signal', 'onProgress'] as const),
  ]);
  checkSourceOptions(options);
  checkText('dir', options.dir);
  throwIfAborted(options.signal);
  return prepare(options).catch(rethrow);
}

async function prepare(options: BootFilesOptions): Promise<BootFiles> {
  const dir = resolve(options.dir);
  const source = await identifyRootSource(options.from, dir);
  await checkDestination(dir);

  const firstMade = await mkdir(dir, { recursive: true });
  try {
    const workspace = new Workspace(await mkdtemp(join(dir, '.building-')), options.signal);
    try {
      const { kernel, initrd, supportsDax } = await prepareKernel(options, workspace);
      const { tree, config } = await prepareContents(options, source, workspace);
      const { path: root } = await writeFileSystem(tree, workspace.newPath(), workspace);
      const rootKind = options.root ?? (supportsDax ? 'pmem' : 'block');
      return {
        ...(await publish({ kernel, initrd, root }, dir)),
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

async function checkDestination(dir: string): Promise<void> {
  for (const path of Object.values(fileNames).map((name) => join(dir, name))) {
    if (!(await lstat(path).catch(unless('ENOENT', 'ENOTDIR')))) continue;
    // A snapshot that was taken on the old root would be corrupted by a new one.
    throw new VmforkError('ALREADY_EXISTS', `${path} already exists. Remove it, or use another dir.`, {
      path,
    });
  }
}

/** Links, unlike renames, fail if another build got there first. */
async function publish(made: Paths, dir: string): Promise<Paths> {
  const published: Partial<Paths> = {};
  try {
    for (const file of ['kernel', 'initrd', 'root'] as const) {
      await link(made[file], join(dir, fileNames[file]));
      published[file] = join(dir, fileNames[file]);
    }
  } catch (error) {
    for (const path of Object.values(published)) await rm(path);
    throw error;
  }
  return published as Paths;
}
