import { randomBytes } from 'node:crypto';
import { isIP, isIPv4 } from 'node:net';
import type { Duplex } from 'node:stream';
import { checkInteger, checkOptions, checkText, outOfRange, wrongType } from '../../base/arguments.js';
import { closedError, VmforkError } from '../../base/errors.js';
import type { Dial } from './dial.js';
import { printable } from './guest-error.js';
import { RunningClock } from './running-clock.js';
import { Session } from './session.js';
import {
  type AgentLimits,
  checkDuration,
  checkEnvs,
  checkLimits,
  checkPositions,
  checkRequestOptions,
  defaultLimits,
  type RequestOptions,
  type StreamPositions,
} from './settings.js';
import { Tunnel } from './tunnel.js';

export interface AgentClientOptions extends Partial<AgentLimits> {
  dial: Dial;
  /** What `interrupt()` returned for the capture that this guest was restored from. */
  positions?: StreamPositions;
}

export interface TimeOptions extends RequestOptions {
  /** The guest's time at the moment of the call, in ms since 1970. Default: the host's. */
  time?: number | Date;
}

export interface AfterForkOptions extends TimeOptions {
  hostname: string;
  /** 32 lower-case hexadecimal digits. Default: random. */
  machineId?: string;
  /** Added to the inherited defaults of later commands. */
  envs?: Record<string, string>;
  /** 32 to 512 bytes for the kernel's generator. Default: random. */
  entropy?: Uint8Array;
  /** When the after-fork hook is killed. Default: the client's `requestTimeoutMs`. */
  hookTimeoutMs?: number;
}

export interface NetworkSettings extends RequestOptions {
  address: string;
  prefix: number;
  gateway?: string;
  /** Replaces /etc/resolv.conf, if given. */
  dns?: readonly string[];
}

/**
 * The host's side of one guest's agent. It connects when first needed and again after any break,
 * and each request runs once in the guest. While nothing is pending it lets the process exit.
 */
export class AgentClient implements AsyncDisposable {
  readonly limits: Readonly<AgentLimits>;
  readonly #dial: Dial;
  #session: Session;
  #interruptions = 0;
  #closed = false;

  constructor(options: AgentClientOptions) {
    const limitNames = Object.keys(defaultLimits) as (keyof AgentLimits)[];
    const { dial, positions = [] } = checkOptions('options', options, ['dial', 'positions', ...limitNames]);
    if (typeof dial !== 'function') throw wrongType('dial', 'a function', dial);
    this.limits = checkLimits(options);
    this.#dial = dial;
    this.#session = new Session(dial, this.limits, checkPositions(positions));
  }

  /**
   * An operation keeps the session that it began in, so that it cannot go on after a reset.
   * @internal
   */
  get session(): Session {
    return this.#session;
  }

  /**
   * Leaves the connection ahead of a capture or a pause, without the guest's help. Requests wait, and their
   * time limits stop, until each `interrupt()` has had its `resume()`.
   * @returns how much of each command's output has been handed to its reader. A client that is given this
   * continues from the very next byte.
   */
  interrupt(): StreamPositions {
    this.#interruptions++;
    this.#session.setHeld(true);
    return this.#session.positions();
  }

  /** Reconnects at once if requests or streams are open, and otherwise at the next request. */
  resume(): void {
    if (this.#interruptions > 0 && --this.#interruptions === 0) this.#session.setHeld(false);
  }

  /** @internal Lets requests through during `work`, for a guest that runs although it is interrupted. */
  protected async uninterrupted(work: () => Promise<void>): Promise<void> {
    this.#session.setHeld(false);
    await work().finally(() => this.#session.setHeld(this.#interruptions > 0));
  }

  /**
   * For when the guest is replaced, as by a rollback. All that is open rejects with `error`, and later
   * requests start afresh from `positions`. An interruption stays in force.
   */
  reset(error: Error, positions: StreamPositions = []): void {
    if (!(error instanceof Error)) throw wrongType('error', 'an Error', error);
    checkPositions(positions);
    if (this.#closed) return;
    const previous = this.#session;
    this.#session = new Session(this.#dial, this.limits, positions);
    this.#session.setHeld(this.#interruptions > 0);
    previous.end(error);
  }

  /** Resolves once the agent answers. */
  async ping(options: RequestOptions = {}): Promise<void> {
    await this.#session.request('ping', {}, checkRequestOptions(options));
  }

  /**
   * Makes a restored guest its own, in one round trip: it reseeds the kernel's generator, sets the clock,
   * hostname, machine id and default variables, and then runs /etc/vmfork/after-fork if there is one.
   * Only after a slow reply does it set the clock again.
   * @throws HOOK_FAILED with the end of the hook's output, if that fails or takes too long
   */
  async afterFork(options: AfterForkOptions): Promise<void> {
    const names = ['hostname', 'machineId', 'envs', 'entropy', 'time', 'hookTimeoutMs'] as const;
    const { signal, requestTimeoutMs = this.limits.requestTimeoutMs } = checkRequestOptions(options, names);
    const { hostname, machineId = randomBytes(16).toString('hex'), entropy = randomBytes(64) } = options;
    if (!(entropy instanceof Uint8Array)) throw wrongType('entropy', 'a Uint8Array', entropy);
    checkInteger('entropy.length', entropy.length, 32, 512);
    const timeoutMs = checkDuration(
      'hookTimeoutMs',
      options.hookTimeoutMs ?? this.limits.requestTimeoutMs,
      1,
    );
    const fields = {
      hostname: checkPattern(
        'hostname',
        hostname,
        /^\w[\w.-]{0,63}$/,
        'up to 64 letters, digits, "-" and "."',
      ),
      machineId: checkPattern('machineId', machineId, /^[0-9a-f]{32}$/, '32 lower-case hexadecimal digits'),
      envs: checkEnvs(options.envs),
      timeMs: new RunningClock(options.time),
      timeoutMs,
    };
    const session = this.#session;
    const reply = await session.request('afterFork', fields, {
      signal,
      body: entropy,
      requestTimeoutMs: requestTimeoutMs && Math.min(requestTimeoutMs + timeoutMs, 2 ** 31 - 1),
    });
    const exitCode = reply.has('exitCode') ? reply.integer('exitCode', 0, 255) : 0;
    if (exitCode === 0) return fields.timeMs.correct(session, { signal, requestTimeoutMs });
    const output = reply.body.toString();
    const how = reply.flag('timedOut') ? `ran for more than ${timeoutMs} ms` : `exited with ${exitCode}`;
    const message = `The image's /etc/vmfork/after-fork ${how}. Correct or remove it.\n${printable(output)}`;
    throw new VmforkError('HOOK_FAILED', message.trimEnd(), { exitCode, output });
  }

  /** Sets the guest's clock, which falls behind while it is paused or suspended. */
  async setTime(options: TimeOptions = {}): Promise<void> {
    const request = checkRequestOptions(options, ['time']);
    await new RunningClock(options.time).correct(this.#session, request);
  }

  /** Brings up eth0 with an IPv4 address and a default route, in place of any earlier ones. */
  async configureNetwork(settings: NetworkSettings): Promise<void> {
    const request = checkRequestOptions(settings, ['address', 'prefix', 'gateway', 'dns']);
    const { address, prefix, gateway, dns } = settings;
    checkAddress('address', address, isIPv4);
    checkInteger('prefix', prefix, 1, 32);
    if (gateway !== undefined) checkAddress('gateway', gateway, isIPv4);
    if (dns !== undefined && !Array.isArray(dns)) throw wrongType('dns', 'an array of addresses', dns);
    for (const server of dns ?? []) checkAddress('dns', server, isIP);
    await this.#session.request('network', { address, prefix, gateway, dns }, request);
  }

  /** Writes the guest's dirty pages to its disks. */
  async sync(options: RequestOptions = {}): Promise<void> {
    await this.#session.request('sync', {}, checkRequestOptions(options));
  }

  /** Stops all processes, until `thaw` or `afterFork`. New commands wait. */
  async freeze(options: RequestOptions = {}): Promise<void> {
    await this.#session.request('freeze', {}, checkRequestOptions(options));
  }

  /** It is a field, which an agent that cannot freeze skips, so it waits for no list of capabilities. */
  async thaw(): Promise<void> {
    await this.#session.request('ping', { thaw: true });
  }

  /** Signals all that commands have started, and gives whether there was any. The signal 0 only asks. */
  async signalAll(signal: number, options: RequestOptions = {}): Promise<boolean> {
    return (await this.#session.request('signalAll', { signal }, checkRequestOptions(options))).flag('found');
  }

  /** Connects to localhost in the guest. Across a fork the connection lasts in the parent, and ends in children. */
  async connectPort(port: number, options: RequestOptions = {}): Promise<Duplex> {
    return Tunnel.open(this.#session, checkInteger('port', port, 1, 65_535), checkRequestOptions(options));
  }

  /** All that is open, and every later request, rejects with `error`. The guest's commands run on. */
  close(error: Error = closedError('sandbox')): void {
    this.#closed = true;
    this.#session.end(error);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }
}

function checkPattern(name: string, value: string, pattern: RegExp, expected: string): string {
  if (!pattern.test(checkText(name, value))) throw outOfRange(name, expected, value);
  return value;
}

function checkAddress(name: string, value: string, isValid: (address: string) => boolean | number): void {
  const expected = isValid === isIPv4 ? 'an IPv4 address' : 'an IP address';
  if (!isValid(checkText(name, value))) throw outOfRange(name, expected, value);
}
