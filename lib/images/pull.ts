import { mkdir, readdir, rm, stat, writeFile } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { unless, VmforkError } from '../base/errors.js';
import { runTool, type Tool } from '../base/run-tool.js';
import { linkSignals } from '../base/scope.js';
import { ended } from '../base/waiting.js';
import { diffIdsOf } from './container-image.js';
import { isDigest } from './manifest-files.js';
import { Budget, type Workspace } from './workspace.js';

export interface PullOptions {
  maxMiB: number;
  /** How long the download may stand still. */
  stallMs?: number;
  /** Says which layers need no download, by the digest of the uncompressed tar. */
  isKnown?: (diffId: string) => Promise<boolean>;
}

export const skopeo: Tool = { program: 'skopeo', debianPackage: 'skopeo' };
const pollMs = 500;
const defaultStallMs = 300_000;

/** Downloads an image into an OCI layout, in which the blobs of known layers are empty. */
export async function pull(given: string, workspace: Workspace, options: PullOptions): Promise<string> {
  // skopeo refuses a tag beside a digest, and other tools ignore it.
  const reference = given.replace(/:[\w.-]+@/, '@');
  const layout = resolve(workspace.dir, 'pulled');
  await rm(layout, { recursive: true, force: true });
  // skopeo fetches no blob whose name the layout already has.
  for (const digest of await knownBlobs(reference, workspace, options)) {
    const path = join(layout, 'blobs', ...digest.split(':'));
    await mkdir(dirname(path), { recursive: true });
    await writeFile(path, '');
  }
  // A relative name, because skopeo would take a colon in the path for the start of a tag.
  const args = ['copy', '--quiet', '--remove-signatures', '--', reference, 'oci:pulled:image'];
  using stop = linkSignals(workspace.signal);
  const copying = runTool(skopeo, args, { cwd: workspace.dir, signal: stop.signal });
  try {
    await Promise.race([copying, enforce(options, reference, layout, stop.signal)]);
    await copying;
    return layout;
  } finally {
    stop.abort();
    await ended(copying);
  }
}

/** The digests that the registry has for known layers, which depend on how it compressed them. */
async function knownBlobs(
  reference: string,
  { signal }: Workspace,
  { isKnown, stallMs: timeoutMs = defaultStallMs }: PullOptions,
): Promise<string[]> {
  if (!isKnown) return [];
  const inspect = async (...flags: string[]): Promise<Record<string, unknown>> =>
    JSON.parse(await runTool(skopeo, ['inspect', ...flags, '--', reference], { signal, timeoutMs }));
  const findKnown = async (): Promise<boolean[]> => {
    const known: boolean[] = [];
    for (const diffId of diffIdsOf(await inspect('--config')) ?? []) known.push(await isKnown(diffId));
    return known;
  };
  // Listing the tags is slow, but an old skopeo cannot be told to leave it.
  const describe = async (): Promise<Record<string, unknown>> =>
    (await inspect('--no-tags').catch(unless('TOOL_FAILED'))) ?? inspect();
  const [finding, describing] = [findKnown(), describe()];
  await Promise.all([ended(finding), ended(describing)]);
  const known = await finding;
  if (!known.includes(true)) return [];
  const { Layers: blobs } = await describing;
  if (!Array.isArray(blobs) || blobs.length !== known.length) return [];
  return blobs.filter((digest, index) => known[index] && isDigest(digest));
}

/** skopeo has no limit on size, and its own on time would also end a slow download that makes progress. */
async function enforce(
  { maxMiB, stallMs = defaultStallMs }: PullOptions,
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
