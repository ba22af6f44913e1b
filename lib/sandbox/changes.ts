import { VmforkError } from '../base/errors.js';
import type { SnapshotReference, Vm, WaitOptions } from '../index.js';
import { AgentClient } from './agent/client.js';
import { dialVsock } from './agent/dial.js';
import type { Session } from './agent/session.js';
import { download, linesOf } from './agent/transfers.js';
import { FileType } from './files.js';
import { readLabel } from './label.js';

export interface FileChange {
  /** Absolute. */
  path: string;
  change: 'added' | 'modified' | 'removed';
  /** A symbolic link counts as a file. */
  type: FileType;
}

/** For each path that may differ from the image, its version there and in the guest. None means absent. */
type Versions = Map<string, { before?: string; now?: string }>;

const maxPaths = 2_000_000;
const maxCharacters = 2 ** 28;

/** Only a guest can read its file system, so the snapshot is run for a moment, with its processes frozen. */
export async function changesSince(
  vm: Vm,
  client: AgentClient,
  snapshot: SnapshotReference,
  options: WaitOptions,
): Promise<FileChange[]> {
  const now = await listVersions(client.session, options.signal);
  const then = await vm.peek(snapshot, options, async ({ spec, vsockPath }, signal) => {
    if (readLabel(spec.labels, 'That snapshot').image !== readLabel(vm.labels, vm.id).image) {
      const message = `That snapshot is of another image than ${vm.id}. Name one of the same build.`;
      throw new VmforkError('INCOMPATIBLE', message);
    }
    await using earlier = new AgentClient({ ...client.limits, dial: dialVsock(vsockPath as string) });
    return await listVersions(earlier.session, signal);
  });
  return compare(then, now);
}

async function listVersions(session: Session, signal: AbortSignal | undefined): Promise<Versions> {
  const versions: Versions = new Map();
  let [paths, characters] = [0, 0];
  for await (const line of linesOf(download(session, 'listChanges', {}, { signal, requestTimeoutMs: 0 }))) {
    const [before, now] = ['before', 'now'].map((name) => (line.has(name) ? line.text(name) : undefined));
    const path = line.path('path');
    versions.set(path, { before, now });
    characters += path.length + (before?.length ?? 0) + (now?.length ?? 0);
    if (++paths > maxPaths || characters > maxCharacters) {
      const message = `More than ${maxPaths} paths, or 256 MiB of names, differ from the image. Put such files into its layers.`;
      throw new VmforkError('RESOURCE_LIMIT', message, { maxPaths });
    }
  }
  return versions;
}

function compare(earlier: Versions, later: Versions): FileChange[] {
  const changes: FileChange[] = [];
  for (const path of [...new Set([...earlier.keys(), ...later.keys()])].sort()) {
    const [first, second] = [earlier.get(path), later.get(path)];
    const [from, to] = [first ? first.now : second?.before, second ? second.now : first?.before];
    if (from === to) continue;
    const change = from === undefined ? 'added' : to === undefined ? 'removed' : 'modified';
    changes.push({ path, change, type: (to ?? from)?.startsWith('d') ? FileType.DIR : FileType.FILE });
  }
  return changes;
}
