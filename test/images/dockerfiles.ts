// Builds Dockerfiles with a stand-in for the guest, and reads the result as the guest's overlay would show it.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  type LayeredFiles,
  type LayeredOptions,
  prepareLayeredFiles,
  type RunStep,
} from '#lib/images/index.js';
import { StoreBuildCache } from '#lib/sandbox/build-cache.js';
import { debugfs, saved, scratch } from './harness.js';
import { listOverlay } from './overlay.js';
import { builtIn, type Files, type TarEntry, tarOf, vmlinux, writeFiles } from './samples.js';

export interface Options extends Partial<LayeredOptions> {
  store?: string;
  /** What a RUN changes. Default: nothing. */
  guest?: (step: RunStep) => TarEntry[] | Promise<TarEntry[]>;
}

export interface Result extends LayeredFiles {
  runs: RunStep[];
  messages: string[];
  /** Removing it ends the image's hold on the cache. */
  dir: string;
}

/** What tells that a directory or tar without programs is a root. */
export const rootMark = { name: 'etc/vmfork/image.json', content: '{}' };

/** Gives the directory, which is also the context. */
export function project(dockerfile: string | Buffer, files: Files = {}): string {
  return writeFiles(scratch(), { ...files, Dockerfile: dockerfile });
}

export async function buildProject(
  context: string,
  { store = scratch(), guest = () => [], ...options }: Options = {},
): Promise<Result> {
  const [dir, runs, messages] = [scratch(), [] as RunStep[], [] as string[]];
  const files = await prepareLayeredFiles({
    ...{ from: join(context, 'Dockerfile'), dir: join(dir, 'image'), cache: new StoreBuildCache(store, dir) },
    ...{ kernel: saved(vmlinux(builtIn.boot)), agent: saved('the agent'), memoryMiB: 512, maxDevices: 6 },
    onProgress: ({ step, message }) => step === 'dockerfile' && messages.push(message),
    runStep: async (step) => {
      runs.push(step);
      writeFileSync(step.layerPath, await tarOf(await guest(step)));
    },
    ...options,
  });
  return { ...files, runs, messages, dir };
}

/** The mode and owner of each path, without what the builder adds. */
export async function listing({ root }: LayeredFiles): Promise<Record<string, string>> {
  const lines = await listOverlay(root.map(({ path }) => path));
  const entries = lines.map((line) => /^(.+?) 0?(\d{5,6} \d+\/\d+) /.exec(line)?.slice(1) ?? []);
  return Object.fromEntries(entries.filter(([path]) => !/^(lost\+found|etc|etc\/vmfork.*)$/.test(path)));
}

export async function pathsOf(files: LayeredFiles): Promise<string[]> {
  return Object.keys(await listing(files));
}

/** Of a file that is not empty, and that no whiteout hides. */
export async function textOf({ root }: LayeredFiles, path: string): Promise<string> {
  for (const fileSystem of root) {
    const text = await debugfs(fileSystem.path, `cat "${path}"`);
    if (text !== '') return text;
  }
  return '';
}
