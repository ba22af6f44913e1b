// Has the daemon build one recipe, and tells its progress in the client's terms.
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { ArgsOf, DaemonClient } from '../../daemon/client.js';
import { checkNetworkSupport } from '../../network/preflight.js';
import type { BuildLog } from './build-log.js';
import { type Build, snapshotOf, type Template } from './catalog.js';
import type { Recipe, Translation } from './dockerfile.js';
import { readyCheck, serviceCommand } from './scripts.js';

export interface Job {
  template: Template;
  build: Build;
  recipe: Recipe;
  translation: Translation;
  /** It holds the archives. */
  dir: string;
  noCache: boolean;
  log: BuildLog;
  stop: AbortController;
  /** Where it has got to, as E2B's SDKs name a step. */
  step: string;
}

const readyTimeoutMs = 600_000;
/** A build shares the host with sandboxes, and its client cannot raise this. */
const bootTimeoutMs = 180_000;

export async function runBuild(daemon: DaemonClient, job: Job): Promise<void> {
  const { template, build, recipe, translation, dir, noCache, log, stop } = job;
  const from = join(dir, 'Dockerfile');
  await writeFile(from, translation.text);
  const args: ArgsOf<'build'> = {
    ...{ from, noCache, bootTimeoutMs, name: snapshotOf(template, build), buildArgs: translation.buildArgs },
    ...{ vcpus: build.cpuCount, memoryMiB: build.memoryMB, diskMiB: build.diskMB },
    contexts: translation.contexts,
    network: await hasNetwork(log),
    metadata: { e2b: { ...translation.defaults, templateID: template.id } },
    ...serviceOf(recipe),
  };
  let isDone = false;
  for await (const event of await daemon.events('build', args, { signal: stop.signal })) {
    if ('output' in event) log.addOutput(event.output, event.stream);
    else if ('image' in event) isDone = true;
    else describe(job, event);
  }
  if (!isDone) throw new Error("The daemon ended the build without an image. See the server's log.");
}

/** The lines of the Dockerfile mean nothing to a client, which has never seen it. */
export function explain(job: Job, error: Error): { message: string; step?: string } {
  if (job.stop.signal.aborted) return { message: String(job.stop.signal.reason) };
  const line = /Dockerfile:(\d+)/.exec(error.message)?.[1];
  const { step, label } = job.translation.instructions[Number(line) - 2] ?? { step: job.step };
  const message = error.message.replace(/^Dockerfile:\d+: /, '').replace(/ at Dockerfile:\d+/, '');
  return { step, message: `${label ? `${label}: ` : ''}${message}`.slice(0, 4096) };
}

async function hasNetwork(log: BuildLog): Promise<boolean> {
  try {
    await checkNetworkSupport();
    return true;
  } catch (error) {
    log.add(
      'warn',
      `This server cannot give guests a network, so the steps run without one. ${(error as Error).message}`,
    );
    return false;
  }
}

function serviceOf({ startCmd, readyCmd }: Recipe): Partial<ArgsOf<'build'>> {
  if (!startCmd && !readyCmd) return {};
  const start = serviceCommand(startCmd || 'true');
  return readyCmd ? { start, ready: readyCheck(readyCmd), readyTimeoutMs } : { start };
}

function describe(job: Job, { step, message }: { step: string; message: string }): void {
  const { translation, recipe, log } = job;
  const number = step === 'dockerfile' && /^\[(\d+)\//.exec(message)?.[1];
  const instruction = number && translation.instructions[Number(number) - 1];
  if (instruction) {
    job.step = instruction.step;
    const suffix = message.endsWith(' (cached)') ? ' (cached)' : '';
    if (instruction.label) log.add('info', `[${instruction.step}] ${instruction.label}${suffix}`);
  } else if (step === 'service') {
    if (recipe.startCmd) log.add('info', `Starting ${recipe.startCmd}`);
    if (recipe.readyCmd) log.add('info', `Waiting for ${recipe.readyCmd}`);
  } else if (step === 'dockerfile') log.add('warn', message.replace(/^Dockerfile:\d+: /, ''));
  else {
    if (step === 'boot') job.step = 'finalize';
    log.add('info', message);
  }
}
