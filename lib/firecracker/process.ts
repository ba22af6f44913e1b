import { constants } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApiConnection } from '../base/api-connection.js';
import { attemptAll, report } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { holding, native } from '../base/native.js';
import type { Handle, NativeChild } from '../base/native-types.js';
import { programPath } from '../base/programs.js';
import { type Deferred, deferred, throwIfAborted } from '../base/waiting.js';
import { FirecrackerApi } from './api.js';
import { pump, writeAll } from './pipe.js';
import { ProcessEnv, type ProcessSpec, type SpawnContext } from './process-env.js';
import type { SharedPath } from './shared-path.js';
import { killTimeoutMs, type Vmm, type VmmExit } from './vmm.js';

const { SIGCONT, SIGKILL, SIGSTOP } = constants.signals;
const maxLogCharacters = 2048;
const maxEarlyOutputBytes = 2 ** 16;
/** A program that Firecracker's wrapper left behind could hold the pipes open for ever. */
const pipeGraceMs = 200;

interface Status {
  code?: number;
  signal?: number;
  error?: Error;
}

/** A Firecracker of ours. It dies with this process. */
export class FirecrackerProcess implements Vmm {
  readonly pid: number;
  readonly env: ProcessEnv;
  readonly exited: Promise<VmmExit>;
  readonly #child: NativeChild;
  readonly #timeoutMs: number;
  readonly #givenUp: Deferred<Status> = deferred();
  readonly #freed: Promise<void>;
  #api: FirecrackerApi | undefined;
  #hasExited = false;
  #killDeadline: NodeJS.Timeout | undefined;
  #log = '';
  #earlyOutput: Buffer = Buffer.alloc(0);
  #receive: ((chunk: Buffer) => void) | undefined;

  private constructor(child: NativeChild, env: ProcessEnv, timeoutMs: number) {
    this.pid = child.pid;
    this.env = env;
    this.#child = child;
    this.#timeoutMs = timeoutMs;
    this.exited = this.#watch();
    this.#freed = this.exited.then(() => env.close());
  }

  /** Resolves once the API answers. */
  static async start(
    context: SpawnContext,
    spec: ProcessSpec,
    signal?: AbortSignal,
  ): Promise<FirecrackerProcess> {
    const env = await ProcessEnv.prepare(context, spec);
    const child = await native()
      .spawn([programPath('vmfork-launch'), ...env.launchArguments])
      .catch(async (error) => {
        await env.close();
        throw error;
      });
    const process = new FirecrackerProcess(child, env, context.requestTimeoutMs);
    try {
      const connection = await process.#connect(signal);
      process.#api = new FirecrackerApi(connection, context.binary.version, () => process.explainExit());
      return process;
    } catch (error) {
      await process.kill();
      throw error;
    }
  }

  get api(): FirecrackerApi {
    return this.#api as FirecrackerApi;
  }

  get hasExited(): boolean {
    return this.#hasExited;
  }

  /** It is released once `hasExited` is set. */
  get handle(): Handle<'child'> {
    return this.#child.handle;
  }

  newFile(name: string, onDisk = false): SharedPath {
    return this.env.newFile(name, onDisk);
  }

  resolve(theirs: string): string {
    return this.env.resolve(theirs);
  }

  onOutput(receive: ((chunk: Buffer) => void) | undefined): void {
    this.#receive = receive;
    if (this.#earlyOutput.length > 0) receive?.(this.#earlyOutput);
    this.#earlyOutput = Buffer.alloc(0);
  }

  writeInput(bytes: Uint8Array): Promise<void> {
    return writeAll(this.#child.input, bytes, () => !this.hasExited);
  }

  /** Stops or continues all of its threads. Unlike a request, this works on one that hangs. */
  setHalted(isHalted: boolean): void {
    if (!this.hasExited) native().signalChild(this.handle, isHalted ? SIGSTOP : SIGCONT);
  }

  kill(): Promise<void> {
    if (!this.hasExited) {
      native().signalChild(this.handle, SIGKILL);
      this.#killDeadline ??= setTimeout(() => this.#giveUp(), killTimeoutMs(this.#timeoutMs)).unref();
    }
    return holding(this.#freed);
  }

  /** For a process that has ended, or is ending, when it should not. */
  async explainExit(): Promise<Error> {
    const impatience = setTimeout(() => void this.kill(), this.#timeoutMs);
    const { code, signal, error } = await this.exited;
    clearTimeout(impatience);
    if (error) return error;
    const ending = signal ? `was killed by ${signal}` : `exited with code ${code}`;
    const log = this.#log.trim();
    const facts = { pid: this.pid, exitCode: code, signal, log };
    return new VmforkError('FIRECRACKER_EXITED', `Firecracker ${ending}${log ? `: ${log}` : '.'}`, facts);
  }

  async #connect(signal: AbortSignal | undefined): Promise<ApiConnection> {
    const timeoutMs = this.#timeoutMs;
    // Firecracker gives no sign that it is ready.
    for (let attempt = 0, deadline = performance.now() + timeoutMs; ; attempt++) {
      await sleep(Math.min(1 + attempt / 8, 20));
      throwIfAborted(signal);
      if (this.hasExited) throw await this.explainExit();
      try {
        return ApiConnection.open(join(this.env.dir, 'api.sock'), timeoutMs);
      } catch (error) {
        if (!hasCode(error, 'FIRECRACKER_NOT_FOUND')) throw error;
      }
      if (performance.now() < deadline) continue;
      const message = `Firecracker did not open its API socket in ${timeoutMs} ms. Check the host's load, or raise requestTimeoutMs. ${this.#log}`;
      throw new VmforkError('TIMEOUT', message.trim(), { timeoutMs });
    }
  }

  async #watch(): Promise<VmmExit> {
    const { handle, input, output, errors } = this.#child;
    const pipesClosed = attemptAll("reading Firecracker's output", [
      pump(output, (chunk) => this.#passOn(chunk)),
      pump(errors, (chunk) => {
        this.#log = (this.#log + chunk.subarray(-maxLogCharacters).toString()).slice(-maxLogCharacters);
      }),
    ]);
    const ending: Promise<Status> = Promise.race([native().childExited(handle), this.#givenUp.promise]);
    const { code, signal, error: failure } = await ending.catch((error): Status => ({ error }));
    this.#hasExited = true;
    clearTimeout(this.#killDeadline);
    const wasKilledByOthers = signal === SIGKILL && !this.#killDeadline;
    this.#api?.close();
    native().drop(input);
    // If the watch itself failed, this is what kills the process.
    await native().release(handle);
    await holding(Promise.race([pipesClosed, sleep(pipeGraceMs, undefined, { ref: false })]));
    const error = failure ?? (signal === SIGKILL ? await this.env.whyKilled(wasKilledByOthers) : undefined);
    return {
      ...(code !== undefined && { code }),
      ...(signal && { signal: signalName(signal) }),
      ...(error && { error }),
    };
  }

  /** A process that waits in the kernel, as on a dead file server, cannot die until that wait ends. */
  #giveUp(): void {
    const message = `Process ${this.pid} outlives SIGKILL, and is left to end by itself. Look for what holds it in /proc/${this.pid}/stack.`;
    const error = new VmforkError('TIMEOUT', message, { pid: this.pid });
    report('killing Firecracker', error);
    this.#givenUp.resolve({ error });
  }

  #passOn(chunk: Buffer): void {
    if (this.#receive) this.#receive(chunk);
    else this.#earlyOutput = Buffer.concat([this.#earlyOutput, chunk]).subarray(-maxEarlyOutputBytes);
  }
}

function signalName(number: number): string {
  return Object.entries(constants.signals).find(([, value]) => value === number)?.[0] ?? `signal ${number}`;
}
