import { readdir, stat } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { unless, VmforkError } from '../base/errors.js';
import { runTool, type Tool } from '../base/run-tool.js';
import { linkSignals } from '../base/scope.js';
import { ended } from '../base/waiting.js';
import { Budget, type Workspace } from './workspace.js';

export interface PullLimits {
  maxMiB: number;
  /** How long the download may stand still. */
  stallMs?: number;
}

export const skopeo: Tool = { program: 'skopeo', debianPackage: 'skopeo' };
const pollMs = 500;

/** Downloads an image into an OCI layout. */
export async function pull(reference: string, workspace: Workspace, limits: PullLimits): Promise<string> {
  const layout = resolve(workspace.dir, 'pulled');
  // A relative name, because skopeo would take a colon in the path for the start of a tag.
  const args = ['copy', '--quiet', '--remove-signatures', '--', reference, 'oci:pulled:image'];
  using stop = linkSignals(workspace.signal);
  const copying = runTool(skopeo, args, { cwd: workspace.dir, signal: stop.signal });
  try {
    await Promise.race([copying, enforce(limits, reference, layout, stop.signal)]);
    await copying;
    return layout;
  } finally {
    stop.abort();
    await ended(copying);
  }
}

/** skopeo has no limit on size, and its own on time would also end a slow download that makes progress. */
async function enforce(
  { maxMiB, stallMs = 300_000 }: PullLimits,
  reference: string,
  layout: string,
  signal: AbortSignal,
): Promise<void> {
  for (let lastBytes = 0, changedAt = performance.now(); !signal.aborted; ) {
    const bytes = await bytesUnder(layout);
    new Budget(maxMiB).spend(bytes);
    if (bytes !== lastBytes) [lastBytes, changedAt] = [bytes, performance.now()];
    if (performance.now() - changedAt > stallMs) {
      const message = `Nothing of ${reference} has arrived for ${stallMs} ms. Check the registry and the network.`;
      throw new VmforkError('TIMEOUT', message, { timeoutMs: stallMs });
    }
    await sleep(pollMs, undefined, { signal }).catch(unless('ABORT_ERR'));
  }
}

async function bytesUnder(dir: string): Promise<number> {
  let bytes = 0;
  for (const name of (await readdir(dir, { recursive: true }).catch(unless('ENOENT'))) ?? []) {
    bytes += (await stat(join(dir, name)).catch(unless('ENOENT')))?.size ?? 0;
  }
  return bytes;
}
