import { mkdir } from 'node:fs/promises';
import { toVmforkError } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import {
  bootArgsFor,
  checkSourceOptions,
  prepareContents,
  prepareKernel,
  type SourceOptions,
} from './build-steps.js';
import type { BuildCache } from './cache.js';
import type { LayeredProgress, RunCommand } from './dockerfile/build.js';
import {
  checkDockerfileOptions,
  type DockerfileOptions,
  refuseDockerfileOptions,
} from './dockerfile/options.js';
import { PassingRoots } from './dockerfile/passing-roots.js';
import { isDockerfile } from './dockerfile/text.js';
import type { FileSystem } from './ext4-writer.js';
import type { ImageConfig } from './image-config.js';
import type { KernelFiles } from './kernel-files.js';
import { makeLayeredRoot } from './layered-root.js';
import { affordableKinds, checkFitsPmem, type RootKind } from './root-devices.js';
import { identifyRootSource } from './root-source.js';
import { Workspace } from './workspace.js';

/** A Dockerfile's RUN. */
export interface RunStep extends RunCommand {
  /** The stage so far, until the step ends. Its image.json has the USER, WORKDIR and ENV in force. */
  files: LayeredFiles;
}

export interface LayeredOptions extends SourceOptions, DockerfileOptions {
  /** A new directory on the cache's file system, which holds the results until the caller removes it. */
  dir: string;
  cache: BuildCache;
  /** The guest's, which decides how much of the root goes on pmem. */
  memoryMiB: number;
  /** At least 3. */
  maxDevices: number;
  onProgress?: (progress: LayeredProgress) => void;
  /** Boots a guest, runs `argv`, and writes what changed to `layerPath` as an uncompressed OCI layer. */
  runStep?: (step: RunStep) => Promise<void>;
}

export interface LayeredFiles {
  kernel: string;
  initrd: string;
  bootArgs: string;
  config: ImageConfig;
  /** Attach these read-only, in this order and before any other drive. They must never be written to. */
  root: (FileSystem & { kind: RootKind })[];
}

/** As `prepareBootFiles`, with a root of several file systems that other images share. */
export async function prepareLayeredFiles(options: LayeredOptions): Promise<LayeredFiles> {
  checkSourceOptions(options);
  checkDockerfileOptions(options);
  throwIfAborted(options.signal);
  let failure: { error: unknown } | undefined;
  const { runStep } = options;
  const watched = async (step: RunStep): Promise<void> => {
    try {
      await runStep?.(step);
    } catch (error) {
      failure = { error };
      throw error;
    }
  };
  return prepare({ ...options, runStep: runStep && watched }).catch((error: unknown) => {
    // What a RUN throws names its line already, and is passed on as it is.
    throw failure ? failure.error : toVmforkError(error);
  });
}

async function prepare(options: LayeredOptions): Promise<LayeredFiles> {
  const { from, cache } = options;
  const source = await identifyRootSource(from, options.dir);
  const hasSteps = source.kind === 'archive' && (await isDockerfile(source.location));
  if (!hasSteps) refuseDockerfileOptions(options, from);
  else if ('tag' in options && options.tag !== undefined) {
    throw new TypeError(`tag has no effect, because ${from} is a Dockerfile. Choose a stage with target.`);
  }
  await mkdir(options.dir, { mode: 0o700 });
  const workspace = new Workspace(options.dir, options.signal);
  if (hasSteps) return fromDockerfile(options, workspace);
  const kernel = await prepareKernel(options, workspace, cache);
  const contents = await prepareContents(options, source, workspace, cache);
  const fileSystems = await makeLayeredRoot(contents, options.maxDevices, cache, workspace);
  return toFiles(options, kernel, contents.config, fileSystems);
}

async function fromDockerfile(options: LayeredOptions, workspace: Workspace): Promise<LayeredFiles> {
  const { cache, maxDevices, runStep } = options;
  const { DockerfileBuild } = await import('./dockerfile/build.js');
  const dockerfile = await DockerfileBuild.open(options, runStep !== undefined, workspace);
  const kernel = await prepareKernel(options, workspace, cache);
  const roots = new PassingRoots(cache);
  const { contents, needs } = await dockerfile.build(async (stage, command) => {
    const fileSystems = await makeLayeredRoot(stage, maxDevices, roots, workspace);
    await roots.keepOnly(fileSystems);
    await runStep?.({ ...command, files: toFiles(options, kernel, stage.config, fileSystems) });
  });
  options.onProgress?.({ step: 'filesystem', message: 'Making the root file system' });
  const fileSystems = await makeLayeredRoot(contents, maxDevices, roots.lasting, workspace, needs);
  await roots.keepOnly(fileSystems);
  return toFiles(options, kernel, contents.config, fileSystems);
}

function toFiles(
  options: LayeredOptions,
  { kernel, initrd, supportsDax }: KernelFiles,
  config: ImageConfig,
  fileSystems: readonly FileSystem[],
): LayeredFiles {
  const sizes = fileSystems.map(({ bytes }) => bytes);
  const forced = supportsDax ? options.root : 'block';
  if (forced === 'pmem') checkFitsPmem(sizes, options.memoryMiB);
  const kinds = forced ? sizes.map(() => forced) : affordableKinds(sizes, options.memoryMiB);
  const root = fileSystems.map((fileSystem, index) => ({ ...fileSystem, kind: kinds[index] as RootKind }));
  return { kernel, initrd, bootArgs: bootArgsFor(...kinds), config, root };
}
