import { constants } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApiConnection } from '../base/api-connection.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeChild } from '../base/native-types.js';
import { programPath } from '../base/programs.js';
import { ignore } from '../base/waiting.js';
import { FirecrackerApi } from './api.js';
import { pump, writeAll } from './pipe.js';
import type { Quarters } from './quarters.js';
import type { SharedPath, Vmm, VmmExit } from './vmm.js';

const startTimeoutMs = 60_000;
const maxLogCharacters = 2048;
const maxEarlyOutputBytes = 2 ** 16;
/** A program that Firecracker's wrapper left behind could hold the pipes open for ever. */
const pipeGraceMs = 200;

/** A Firecracker of ours. It dies with this process. */
export class FirecrackerProcess implements Vmm {
  readonly pid: number;
  readonly quarters: Quarters;
  readonly exited: Promise<VmmExit>;
  api!: FirecrackerApi;
  hasExited = false;
  readonly #child: NativeChild;
  readonly #freed: Promise<void>;
  #log = '';
  #earlyOutput: Buffer = Buffer.alloc(0);
  #receive: ((chunk: Buffer) => void) | undefined;

  private constructor(child: NativeChild, quarters: Quarters) {
    this.pid = child.pid;
    this.quarters = quarters;
    this.#child = child;
    this.exited = this.#watch();
    this.#freed = this.exited.then(() => quarters.close());
  }

  /** Takes over the quarters. Resolves once the API answers. */
  static async start(quarters: Quarters, version: string): Promise<FirecrackerProcess> {
    const child = await native()
      .spawn([programPath('vmfork-launch'), ...quarters.launchArguments])
      .catch(async (error) => {
        await quarters.close();
        throw error;
      });
    const process = new FirecrackerProcess(child, quarters);
    try {
      process.api = new FirecrackerApi(await process.#connect(), version, () => process.explainExit());
      if (!process.hasExited) native().makePrompt(child.handle);
      return process;
    } catch (error) {
      await process.kill();
      throw error;
    }
  }

  /** It is released once `hasExited` is set. */
  get handle(): Handle<'child'> {
    return this.#child.handle;
  }

  newFile(name: string, onDisk = false): SharedPath {
    return this.quarters.newFile(name, onDisk);
  }

  onOutput(receive: ((chunk: Buffer) => void) | undefined): void {
    this.#receive = receive;
    if (this.#earlyOutput.length > 0) receive?.(this.#earlyOutput);
    this.#earlyOutput = Buffer.alloc(0);
  }

  writeInput(bytes: Uint8Array): Promise<void> {
    return writeAll(this.#child.input, bytes, () => !this.hasExited);
  }

  kill(): Promise<void> {
    if (!this.hasExited) native().killChild(this.#child.handle);
    return holding(this.#freed);
  }

  /** For a process that has ended, or is ending, when it should not. */
  async explainExit(): Promise<Error> {
    const { code, signal, error } = await holding(this.exited);
    if (error) return error;
    const ending = signal ? `was killed by ${signal}` : `exited with code ${code}`;
    const log = this.#log.trim();
    const facts = { pid: this.pid, exitCode: code, signal, log };
    return new VmforkError('FIRECRACKER_EXITED', `Firecracker ${ending}${log ? `: ${log}` : '.'}`, facts);
  }

  async #connect(): Promise<ApiConnection> {
    // Firecracker gives no sign that it is ready.
    for (let attempt = 0, deadline = Date.now() + startTimeoutMs; Date.now() < deadline; attempt++) {
      await sleep(Math.min(1 + attempt / 8, 20));
      if (this.hasExited) throw await this.explainExit();
      try {
        return await ApiConnection.open(join(this.quarters.dir, 'api.sock'));
      } catch (error) {
        if (!hasCode(error, 'FIRECRACKER_NOT_FOUND', 'FILE_NOT_FOUND')) throw error;
      }
    }
    const message = `Firecracker did not open its API socket in ${startTimeoutMs} ms. Check the host's load. ${this.#log}`;
    throw new VmforkError('TIMEOUT', message.trim(), { timeoutMs: startTimeoutMs });
  }

  async #watch(): Promise<VmmExit> {
    const { handle, input, output, errors } = this.#child;
    const pipesClosed = Promise.allSettled([
      pump(output, (chunk) => this.#passOn(chunk)),
      pump(errors, (chunk) => {
        this.#log = (this.#log + chunk.subarray(-maxLogCharacters).toString()).slice(-maxLogCharacters);
      }),
    ]);
    const { code, signal } = await native()
      .childExited(handle)
      .catch((): { code?: number; signal?: number } => ({}));
    this.hasExited = true;
    native().drop(input);
    // If the watch itself failed, this is what kills the process.
    await native().release(handle);
    await holding(Promise.race([pipesClosed, sleep(pipeGraceMs, undefined, { ref: false })]));
    const error =
      signal === constants.signals.SIGKILL ? await this.quarters.whyKilled().catch(ignore) : undefined;
    return {
      ...(code !== undefined && { code }),
      ...(signal && { signal: signalName(signal) }),
      ...(error && { error }),
    };
  }

  #passOn(chunk: Buffer): void {
    if (this.#receive) this.#receive(chunk);
    else this.#earlyOutput = Buffer.concat([this.#earlyOutput, chunk]).subarray(-maxEarlyOutputBytes);
  }
}

function signalName(number: number): string {
  return Object.entries(constants.signals).find(([, value]) => value === number)?.[0] ?? `signal ${number}`;
}
