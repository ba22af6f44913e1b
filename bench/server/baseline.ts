import { execFile } from 'node:child_process';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { type Lab, scratch } from '../lab.js';
import { hostAgents } from './agents.js';
import { keepImage } from './served.js';

/** Starts a sandbox with the baseline's own library and command. Gives the words that run a command in it. */
export async function baselineSandbox(
  lab: Lab,
  baseline: string,
): Promise<{ exec: string[] } & AsyncDisposable> {
  const [agents, dir] = [await hostAgents(lab), await scratch(lab.dir)];
  const { firecracker } = agents;
  const { Host }: typeof import('vmfork') = await import(pathToFileURL(join(baseline, 'dist/index.js')).href);
  const host = await Host.open({ dir: dir.path, firecracker, pool: 0 });
  await keepImage(host).finally(() => host.close());
  const words = [resolve(baseline, 'dist/cli/main.js'), '--dir', dir.path, '--firecracker', firecracker];
  const vmfork = (...args: string[]): Promise<{ stdout: string }> =>
    promisify(execFile)(process.execPath, [...words, ...args]);
  const id = (await vmfork('start', 'image')).stdout.trim();
  return {
    exec: [process.execPath, ...words, 'exec', id],
    [Symbol.asyncDispose]: async () => {
      await vmfork('kill', id);
      await Promise.all([agents[Symbol.asyncDispose](), dir[Symbol.asyncDispose]()]);
    },
  };
}
