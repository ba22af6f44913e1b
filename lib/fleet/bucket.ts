import { unless, VmforkError } from '../base/errors.js';
import type { Host, Snapshot } from '../index.js';
import { Sandbox } from '../sandbox/index.js';
import type { Membership } from './membership.js';
import type { Database } from './tables/database.js';
import { recordSnapshot } from './tables/lineage.js';
import * as snapshots from './tables/snapshots.js';

export interface Keeping {
  name?: string;
  replace?: boolean;
  metadata?: snapshots.SnapshotInfo['metadata'];
}

/** The fleet's part of the bucket. Bytes go in before a row names them, and out after the last row has gone. */
export class Bucket {
  readonly #db: Database;
  readonly #host: Host;
  readonly #membership: Membership;

  constructor(db: Database, host: Host, membership: Membership) {
    this.#db = db;
    this.#host = host;
    this.#membership = membership;
  }

  /** `run` is the one that it was taken from, if that was the fleet's. Any host can load it once this resolves. */
  async upload(snapshot: Snapshot, run: string | null, signal: AbortSignal, rehearse = false): Promise<void> {
    const { id } = snapshot;
    const info = await snapshot.info({ signal });
    const described = { ...info, name: null, keptAt: null, parent: run };
    await snapshots.addObject(this.#db, this.#membership.id, described, Sandbox.isPortable(snapshot));
    const options = { name: nameInBucket(id), replace: true, signal };
    // A rehearsal runs a copy, which a template can afford, and a sandbox that must not run twice cannot.
    if (rehearse && Sandbox.isSandbox(snapshot)) await Sandbox.push(this.#host, snapshot, options);
    else await this.#host.snapshots.push(snapshot, { ...options, rehearse: rehearse ? undefined : false });
    await recordSnapshot(this.#db, { id, parent: run, metadata: info.metadata });
  }

  /** Before work that a name which is taken would waste. */
  async checkName({ name, replace }: Keeping, id?: string): Promise<void> {
    const other = name === undefined || replace ? undefined : await snapshots.findSnapshot(this.#db, name);
    if (other && other.id !== id) throw snapshots.nameIsTaken(name as string);
  }

  /** For a snapshot that is in the bucket. */
  async name(id: string, { name = id, replace, metadata }: Keeping): Promise<snapshots.SnapshotInfo> {
    if (metadata) await recordSnapshot(this.#db, { id, parent: null, metadata });
    return snapshots.addName(this.#db, id, name, replace);
  }

  /** Gives the fleet a snapshot of this host's own store, or one that was pushed to the bucket. */
  async publish(
    word: string,
    { rehearse = true, ...keeping }: Keeping & { rehearse?: boolean },
    signal: AbortSignal,
  ): Promise<snapshots.SnapshotInfo> {
    await using snapshot = await this.#host.snapshots.get(word, { signal });
    const named = { ...keeping, name: keeping.name ?? snapshot.name };
    await this.checkName(named, snapshot.id);
    await this.upload(snapshot, null, signal, rehearse);
    return await this.name(snapshot.id, named);
  }

  /** Frees the snapshots that nothing has used for `graceMs`, and gives their number. */
  async sweep(graceMs: number): Promise<number> {
    const { remote } = this.#host;
    if (!remote) throw new VmforkError('INVALID_STATE', 'This host has no bucket. Give --remote.');
    const unused = await snapshots.findUnused(this.#db, graceMs);
    for (const id of unused) {
      await this.#db.transaction(async (queries) => {
        if (await snapshots.removeObject(queries, id))
          await remote.delete(nameInBucket(id)).catch(unless('NOT_FOUND'));
      });
    }
    if (unused.length > 0) await remote.gc();
    return unused.length;
  }
}

/** Apart from the names that users push. */
function nameInBucket(id: string): string {
  return `fleet:${id}`;
}
