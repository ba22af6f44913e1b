// Firecracker driven by hand, to judge boot files and hosts apart from the library's own VM code.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { request } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { setTimeout } from 'node:timers/promises';

const pollMs = 20;

export class BareFirecracker {
  /** What it has printed so far, the guest's console included. */
  output = '';
  #process;
  #closed;

  /**
   * @param {string} binary
   * @param {string} dir its working directory, which holds its sockets
   */
  constructor(binary, dir) {
    this.dir = dir;
    this.#process = spawn(binary, ['--api-sock', 'api.sock', '--level', 'Warn'], { cwd: dir });
    this.#closed = once(this.#process, 'close').catch((error) => {
      this.output += error.message;
    });
    for (const stream of [this.#process.stdout, this.#process.stderr]) {
      stream.on('data', (chunk) => {
        this.output += chunk;
      });
    }
  }

  /**
   * @param {string} binary
   * @returns {Promise<BareFirecracker>}
   */
  static async start(binary) {
    return new BareFirecracker(binary, await mkdtemp(join(tmpdir(), 'vmfork-bare-')));
  }

  /**
   * @param {'PUT' | 'PATCH'} method
   * @param {string} path
   * @param {object} body
   */
  async call(method, path, body) {
    const socketPath = join(this.dir, 'api.sock');
    await this.#until(() => existsSync(socketPath), 'open its socket', 60_000);
    const [response] = await once(
      request({ socketPath, method, path }).end(JSON.stringify(body)),
      'response',
    );
    const reply = await text(response);
    if (response.statusCode !== 204) throw new Error(`${method} ${path} gave ${reply}`);
  }

  /**
   * @param {import('#lib/sandbox/images/index.js').BootFiles} files
   * @param {{ overlay?: string }} options
   */
  async boot({ kernel, initrd, root, rootKind, bootArgs }, { overlay } = {}) {
    const drive = (id, path, readOnly) =>
      this.call('PUT', `/drives/${id}`, {
        drive_id: id,
        path_on_host: path,
        is_root_device: false,
        is_read_only: readOnly,
      });
    await this.call('PUT', '/machine-config', { vcpu_count: 1, mem_size_mib: 256 });
    await this.call('PUT', '/boot-source', {
      kernel_image_path: kernel,
      initrd_path: initrd,
      boot_args: bootArgs,
    });
    if (rootKind === 'block') await drive('root', root, true);
    else await this.call('PUT', '/pmem/root', { id: 'root', path_on_host: root, read_only: true });
    if (overlay) await drive('overlay', overlay, false);
    await this.call('PUT', '/vsock', { guest_cid: 3, uds_path: 'vsock.sock' });
    await this.call('PUT', '/actions', { action_type: 'InstanceStart' });
  }

  /**
   * @param {RegExp} pattern
   * @param {number} timeoutMs
   * @returns {Promise<string>} the text that matched
   */
  async waitFor(pattern, timeoutMs) {
    await this.#until(() => pattern.test(this.output), `print ${pattern}`, timeoutMs);
    return pattern.exec(this.output)[0];
  }

  async close() {
    this.#process.kill('SIGKILL');
    await this.#closed;
    await rm(this.dir, { recursive: true, force: true });
  }

  /**
   * @param {() => boolean} condition
   * @param {string} goal
   * @param {number} timeoutMs
   */
  async #until(condition, goal, timeoutMs) {
    const deadline = Date.now() + timeoutMs;
    while (!condition()) {
      if (Date.now() > deadline || this.#process.stdout.closed) {
        throw new Error(`Firecracker did not ${goal}. It printed:\n${this.output}`);
      }
      await setTimeout(pollMs);
    }
  }
}
