import { mkdir } from 'node:fs/promises';
import { rethrow } from '../base/errors.js';
import { throwIfAborted } from '../base/waiting.js';
import {
  type BuildProgress,
  bootArgsFor,
  checkSourceOptions,
  prepareContents,
  prepareKernel,
  type SourceOptions,
} from './build-steps.js';
import type { BuildCache } from './cache.js';
import { checkDockerfileOptions, type DockerfileOptions } from './dockerfile/options.js';
import type { FileSystem } from './ext4-writer.js';
import type { ImageConfig } from './image-config.js';
import { makeLayeredRoot } from './layered-root.js';
import { affordableKinds, checkFitsPmem, type RootKind } from './root-devices.js';
import { identifyRootSource } from './root-source.js';
import { Workspace } from './workspace.js';

export type LayeredProgress = BuildProgress | { step: 'dockerfile'; message: string };

/** A Dockerfile's RUN. */
export interface RunStep {
  /** The stage so far. Its image.json has the USER, WORKDIR and ENV in force. */
  files: LayeredFiles;
  argv: string[];
  /** The ARGs in scope that no ENV overrides. */
  envs: Record<string, string>;
  /** Such as "Dockerfile:7". */
  label: string;
  layerPath: string;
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
  return prepare(options).catch(rethrow);
}

async function prepare(options: LayeredOptions): Promise<LayeredFiles> {
  const { cache } = options;
  const source = await identifyRootSource(options.from, options.dir);
  await mkdir(options.dir, { mode: 0o700 });
  const workspace = new Workspace(options.dir, options.signal);
  const { kernel, initrd, supportsDax } = await prepareKernel(options, workspace, cache);
  const contents = await prepareContents(options, source, workspace, cache);
  const fileSystems = await makeLayeredRoot(contents, options.maxDevices, cache, workspace);

  const sizes = fileSystems.map(({ bytes }) => bytes);
  const forced = supportsDax ? options.root : 'block';
  if (forced === 'pmem') checkFitsPmem(sizes, options.memoryMiB);
  const kinds = forced ? sizes.map(() => forced) : affordableKinds(sizes, options.memoryMiB);
  const root = fileSystems.map((fileSystem, index) => ({ ...fileSystem, kind: kinds[index] as RootKind }));
  return { kernel, initrd, bootArgs: bootArgsFor(...kinds), config: contents.config, root };
}
