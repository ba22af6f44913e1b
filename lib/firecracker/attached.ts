import { lchownSync, mkdirSync } from 'node:fs';
import { rm, stat } from 'node:fs/promises';
import { isAbsolute, join } from 'node:path';
import { ApiConnection, type ApiReply } from '../base/api-connection.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { holding } from '../base/native.js';
import { abortable, withTimeout } from '../base/waiting.js';
import { FirecrackerApi } from './api.js';
import type { SpawnContext } from './process-env.js';
import { createIn, type SharedPath, temporary } from './shared-path.js';
import { killTimeoutMs, type Vmm, type VmmExit } from './vmm.js';

/** A Firecracker that somebody else started. It is not tied to our life, and its console is its owner's. */
export class AttachedProcess implements Vmm {
  readonly pid: number;
  readonly api: FirecrackerApi;
  readonly exited: Promise<VmmExit>;
  readonly #id = newId('.vmfork');
  readonly #context: SpawnContext;
  /** Set when it cannot reach our directories: it is another user's, or in a jail. */
  readonly #stranger: { uid: number; gid: number } | undefined;
  #isOver = false;

  private constructor(
    pid: number,
    connection: ApiConnection,
    version: string,
    context: SpawnContext,
    stranger?: { uid: number; gid: number },
  ) {
    this.pid = pid;
    this.#context = context;
    this.#stranger = stranger;
    const gone = async (): Promise<Error> =>
      new VmforkError('FIRECRACKER_EXITED', `The attached Firecracker (pid ${pid}) has ended.`, { pid });
    this.api = new FirecrackerApi(connection, version, gone);
    this.exited = connection.whenClosed().then(async () => {
      this.#isOver = true;
      connection.close();
      if (stranger)
        await rm(this.resolve(this.#id), { recursive: true, force: true }).catch(
          reporting("removing an attached VM's files"),
        );
      return {};
    });
  }

  static async connect(
    apiSocket: string,
    context: SpawnContext,
    signal: AbortSignal,
  ): Promise<AttachedProcess> {
    const connection = ApiConnection.open(apiSocket, context.requestTimeoutMs);
    try {
      const [reply] = await abortable(connection.send([{ method: 'GET', path: '/version' }]), signal);
      const { body } = reply as ApiReply;
      const version = /"firecracker_version"\s*:\s*"([^"]+)"/.exec(body)?.[1];
      const pid = connection.peer;
      if (!version || pid === 0) {
        const message = `${apiSocket} is not the API socket of a Firecracker that this process can see. Give its --api-sock, from the same or an outer pid namespace.`;
        throw new VmforkError('FIRECRACKER_API', message, { path: apiSocket });
      }
      const [owner, theirRoot, ourRoot] = await Promise.all([
        stat(`/proc/${pid}`),
        stat(`/proc/${pid}/root/`),
        stat('/'),
      ]);
      const isLikeUs =
        owner.uid === process.geteuid?.() && theirRoot.ino === ourRoot.ino && theirRoot.dev === ourRoot.dev;
      return new AttachedProcess(pid, connection, version, context, isLikeUs ? undefined : owner);
    } catch (error) {
      connection.close();
      return rethrow(error);
    }
  }

  resolve(theirs: string): string {
    return isAbsolute(theirs) ? `/proc/${this.pid}/root${theirs}` : `/proc/${this.pid}/cwd/${theirs}`;
  }

  newFile(name: string, onDisk = false): SharedPath {
    if (!this.#stranger) {
      const { runDir, scratchDir } = this.#context;
      const path = createIn(onDisk ? scratchDir : runDir.renew(), `${this.#id}-${name}`);
      return temporary(path, path);
    }
    const dir = this.resolve(this.#id);
    mkdirSync(dir, { recursive: true, mode: 0o711 });
    const ours = createIn(dir, name);
    lchownSync(ours, this.#stranger.uid, this.#stranger.gid);
    return temporary(ours, join(this.#id, name));
  }

  onOutput(): void {}

  async writeInput(): Promise<void> {}

  async kill(): Promise<void> {
    // While its connection is open, the pid is still its own.
    try {
      if (!this.#isOver) process.kill(this.pid, 'SIGKILL');
    } catch (error) {
      if (!hasCode(error, 'ESRCH')) rethrow(error);
    }
    const stuck = (): string =>
      `Process ${this.pid} outlives SIGKILL. Look for what holds it in /proc/${this.pid}/stack.`;
    await withTimeout(holding(this.exited), killTimeoutMs(this.#context.requestTimeoutMs), stuck);
  }

  /** Leaves it running. */
  async detach(): Promise<void> {
    this.api.close();
    await holding(this.exited);
  }
}
