import { createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { rethrow, VmforkError } from '../base/errors.js';
import type { RunStep } from '../images/index.js';
import type { AgentClient } from './agent/client.js';
import type { CommandLine } from './agent/command-requests.js';
import { download } from './agent/transfers.js';
import type { BuildImageOptions } from './build-options.js';
import { CommandExitError } from './command-handle.js';
import { Commands } from './commands.js';
import { stopProcesses } from './service.js';

/** Runs one command of a build. */
export async function runForBuild(
  agent: AgentClient,
  command: CommandLine,
  { setupTimeoutMs: timeoutMs = 1_800_000, onOutput, signal }: BuildImageOptions,
  envs?: Record<string, string>,
): Promise<void> {
  await new Commands(agent).run(command, {
    ...{ envs, timeoutMs, signal },
    onStdout: (text) => onOutput?.(text, 'stdout'),
    onStderr: (text) => onOutput?.(text, 'stderr'),
  });
}

/** Runs a Dockerfile's RUN in a guest that has just booted, and fetches what it changed. */
export async function runStep(agent: AgentClient, step: RunStep, options: BuildImageOptions): Promise<void> {
  const { network, maxRootMiB = 32_768, signal } = options;
  await runForBuild(agent, step.argv, options, step.envs).catch((error: Error) => {
    const subject = `The RUN at ${step.label}${network ? '' : ', which had no network,'}`;
    if (error instanceof CommandExitError) throw error.about(subject);
    if (!signal?.aborted) error.message = `${step.label}: ${error.message}`;
    throw error;
  });
  await stopProcesses(agent, { graceful: false, signal });

  async function* layer(): AsyncGenerator<Buffer> {
    let bytes = 0;
    for await (const { body } of download(agent.session, 'layer', {}, { signal, requestTimeoutMs: 0 })) {
      bytes += body.length;
      if (bytes > maxRootMiB * 2 ** 20) {
        const message = `The RUN at ${step.label} wrote more than ${maxRootMiB} MiB. If that is intended, raise maxRootMiB.`;
        throw new VmforkError('RESOURCE_LIMIT', message, { maxRootMiB });
      }
      yield body;
    }
  }
  await pipeline(layer(), createWriteStream(step.layerPath)).catch(rethrow);
}
