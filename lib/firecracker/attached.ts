import { lchownSync, mkdirSync, writeFileSync } from 'node:fs';
import { rm, stat } from 'node:fs/promises';
import { isAbsolute, join } from 'node:path';
import { ApiConnection, type ApiReply } from '../base/api-connection.js';
import { hasCode, rethrow, VmforkError } from '../base/errors.js';
import { newId } from '../base/ids.js';
import { holding, native } from '../base/native.js';
import { ignore } from '../base/waiting.js';
import { FirecrackerApi } from './api.js';
import type { SharedPath, Vmm, VmmExit } from './vmm.js';

interface Dirs {
  runDir: string;
  scratchDir: string;
}

/** A Firecracker that somebody else started. It is not tied to our life, and its console is its owner's. */
export class AttachedProcess implements Vmm {
  readonly pid: number;
  readonly api: FirecrackerApi;
  readonly exited: Promise<VmmExit>;
  readonly #id = newId('.vmfork');
  readonly #dirs: Dirs;
  /** Set when it cannot reach our directories: it is another user's, or in a jail. */
  readonly #stranger: { uid: number; gid: number } | undefined;
  #isOver = false;

  private constructor(
    pid: number,
    connection: ApiConnection,
    version: string,
    dirs: Dirs,
    stranger?: { uid: number; gid: number },
  ) {
    this.pid = pid;
    this.#dirs = dirs;
    this.#stranger = stranger;
    const gone = async (): Promise<Error> =>
      new VmforkError('FIRECRACKER_EXITED', `The attached Firecracker (pid ${pid}) has ended.`, { pid });
    this.api = new FirecrackerApi(connection, version, gone);
    this.exited = connection.closed.then(async () => {
      this.#isOver = true;
      if (stranger) await rm(this.resolve(this.#id), { recursive: true, force: true }).catch(ignore);
      return {};
    });
  }

  static async connect(
    apiSocket: string,
    dirs: Dirs,
    wait: (reply: Promise<ApiReply>) => Promise<ApiReply>,
  ): Promise<AttachedProcess> {
    const connection = await ApiConnection.open(apiSocket);
    try {
      const { body } = await wait(connection.send({ method: 'GET', path: '/version' }));
      const version = /"firecracker_version"\s*:\s*"([^"]+)"/.exec(body)?.[1];
      const pid = native().listenerPid(apiSocket);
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
      return new AttachedProcess(pid, connection, version, dirs, isLikeUs ? undefined : owner);
    } catch (error) {
      connection.close();
      return rethrow(error);
    }
  }

  /** Our way to a path of its configuration. */
  resolve(theirs: string): string {
    return isAbsolute(theirs) ? `/proc/${this.pid}/root${theirs}` : `/proc/${this.pid}/cwd/${theirs}`;
  }

  newFile(name: string, onDisk = false): SharedPath {
    const base = onDisk ? this.#dirs.scratchDir : this.#dirs.runDir;
    const theirs = this.#stranger ? join(this.#id, name) : join(base, `${this.#id}-${name}`);
    const ours = this.#stranger ? this.resolve(theirs) : theirs;
    if (this.#stranger) mkdirSync(this.resolve(this.#id), { recursive: true, mode: 0o711 });
    writeFileSync(ours, '', { mode: 0o600, flag: 'wx' });
    if (this.#stranger) lchownSync(ours, this.#stranger.uid, this.#stranger.gid);
    return { ours, theirs };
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
    await holding(this.exited);
  }

  /** Leaves it running. */
  async detach(): Promise<void> {
    this.api.close();
    await holding(this.exited);
  }
}
