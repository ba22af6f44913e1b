import { randomUUID } from 'node:crypto';
import { report } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { abortError, optional, throwIfAborted } from '../../base/waiting.js';
import { baseCapabilities, baseGreeting, capabilitiesIn, missingCapability } from './capabilities.js';
import type { Dial } from './dial.js';
import { guestError } from './guest-error.js';
import { Link } from './link.js';
import { checkRequestSize, protocolError, type Reply } from './protocol.js';
import type { AgentLimits, RequestOptions, StreamPositions } from './settings.js';

export interface SendOptions extends RequestOptions {
  /** It must not change until the request settles. */
  body?: Uint8Array;
  /** Takes its turn among the file transfers, whose replies the guest has to hold. */
  bulk?: boolean;
  /** The capability of a field that not every agent knows. One that does not would skip the field. */
  needs?: string;
}

/** Anything that has to fail with the session even while it has no request open. */
export interface Dependent {
  fail(error: Error): void;
  position?(): StreamPositions[number];
}

interface Request {
  id: number;
  op: string;
  fields: object;
  body: Uint8Array | undefined;
  timeoutMs: number;
  timer: NodeJS.Timeout | undefined;
  settle(outcome: Reply | Error): void;
}

const helloId = 0;
const maxBulkRequests = 16;
const maxRedialDelayMs = 100;
/** The request timeout is cut into this many beats, each with its own remedy for silence. */
const beats = 4;

/** Requests that each run once in the guest, however often the connection breaks. */
export class Session {
  readonly limits: AgentLimits;
  readonly dependents = new Set<Dependent>();
  /** The latest write to each command's stdin, which the next one follows. */
  readonly inputs = new Map<number, Promise<unknown>>();
  readonly #name = randomUUID();
  readonly #dial: Dial;
  readonly #inherited: StreamPositions;
  readonly #pending = new Map<number, Request>();
  readonly #queuedBulk = new Set<Request>();
  readonly #activeBulk = new Set<Request>();
  #done: number[] = [];
  #lastNumber = 0;
  #link: Link | undefined;
  /** A frozen guest thaws by itself once it has no client, which must not be before its capture. */
  #mutedLink: Link | undefined;
  #fruitlessLinks = 0;
  /** Known from the first greeting on. */
  #capabilities: ReadonlySet<string> | undefined;
  #held = false;
  #ended: Error | undefined;
  #heartbeat: NodeJS.Timeout | undefined;
  #silentBeats = 0;

  constructor(dial: Dial, limits: AgentLimits, inherited: StreamPositions) {
    this.#dial = dial;
    this.limits = limits;
    this.#inherited = inherited;
  }

  get #greeted(): boolean {
    return this.#capabilities !== undefined;
  }

  /** For requests, handles and readers. The host names them, so it can clean up after a lost reply. */
  newNumber(): number {
    return ++this.#lastNumber;
  }

  /** `fields` is encoded again each time that it is sent. */
  async request(op: string, fields: object = {}, options: SendOptions = {}): Promise<Reply> {
    const { signal, requestTimeoutMs: timeoutMs = this.limits.requestTimeoutMs } = options;
    if (this.#ended) throw this.#ended;
    throwIfAborted(signal);
    checkRequestSize(fields);
    const missing = [op, options.needs ?? op].find(
      (name) => !(this.#capabilities ?? baseCapabilities).has(name),
    );
    if (missing !== undefined) {
      if (this.#greeted) throw missingCapability(missing);
      // Any reply follows the greeting.
      await this.request('ping', {}, { signal, requestTimeoutMs: timeoutMs });
      return this.request(op, fields, options);
    }
    return new Promise((resolve, reject) => {
      const abort = (): void => this.#settle(request, abortError(signal as AbortSignal));
      const settle = (outcome: Reply | Error): void => {
        signal?.removeEventListener('abort', abort);
        if (outcome instanceof Error) reject(outcome);
        else resolve(outcome);
      };
      const { body, bulk } = options;
      const request: Request = {
        id: this.newNumber(),
        op,
        fields,
        body,
        timeoutMs,
        timer: undefined,
        settle,
      };
      signal?.addEventListener('abort', abort);
      this.#pending.set(request.id, request);
      this.#startTimer(request);
      if (bulk) this.#queuedBulk.add(request);
      else this.#send(request);
      this.#proceed();
    });
  }

  /** The requests that `sendAll` makes wake the guest only once. */
  inOneWrite<Result>(sendAll: () => Result): Result {
    return this.#link ? this.#link.inOneWrite(sendAll) : sendAll();
  }

  /** For cleaning up, which has no caller. The end of the session does the same work. */
  async notify(op: string, fields: object): Promise<void> {
    await this.request(op, fields).catch((error) => {
      if (error !== this.#ended) report(`sending "${op}" to a guest's agent`, error);
    });
  }

  /** Makes `dependent` fail with the session, at once if that has ended. */
  adopt(dependent: Dependent): void {
    if (this.#ended) dependent.fail(this.#ended);
    else this.dependents.add(dependent);
  }

  /** A command with several readers is as far as its slowest. */
  positions(): StreamPositions {
    if (!this.#greeted) return this.#inherited;
    const slowest = new Map<number, StreamPositions[number]>();
    for (const dependent of this.dependents) {
      if (!dependent.position) continue;
      const [command, stdout, stderr] = dependent.position();
      const [, otherOut, otherErr] = slowest.get(command) ?? [command, stdout, stderr];
      slowest.set(command, [command, Math.min(stdout, otherOut), Math.min(stderr, otherErr)]);
    }
    return [...slowest.values()];
  }

  /** While held, nothing reaches the guest and no request times out. */
  setHeld(held: boolean): void {
    if (held === this.#held) return;
    this.#held = held;
    const muted = held ? this.#link : undefined;
    muted?.mute();
    if (muted) this.#link = undefined;
    this.#dropLink();
    this.#mutedLink = muted;
    for (const request of this.#pending.values()) this.#startTimer(request);
    this.#proceed();
  }

  end(error: Error): void {
    this.#ended ??= error;
    this.#dropLink();
    for (const dependent of this.dependents) dependent.fail(error);
    this.dependents.clear();
    this.#failAll(error);
  }

  #startTimer(request: Request): void {
    clearTimeout(request.timer);
    const { op, timeoutMs } = request;
    if (this.#held || timeoutMs === 0) return;
    request.timer = setTimeout(() => this.#settle(request, silence(op, timeoutMs)), timeoutMs);
  }

  #send({ id, op, fields, body }: Request): void {
    if (!this.#link?.isOpen) return;
    // An object that begins with a spread and then grows gets a hidden class of its own, each time.
    this.#link.send({ id, op, done: this.#done.splice(0), ...fields }, body);
  }

  #settle(request: Request, outcome: Reply | Error): void {
    this.#remove(request, outcome);
    this.#proceed();
  }

  #failAll(error: Error, matches: (request: Request) => boolean = () => true): void {
    for (const request of this.#pending.values()) if (matches(request)) this.#remove(request, error);
    this.#proceed();
  }

  #remove(request: Request, outcome: Reply | Error): void {
    if (!this.#pending.delete(request.id)) return;
    clearTimeout(request.timer);
    this.#activeBulk.delete(request);
    if (!this.#queuedBulk.delete(request) && this.#link?.isOpen) this.#done.push(request.id);
    request.settle(outcome);
  }

  /** Brings the connection, the heartbeat and the transfers into line with what is pending. */
  #proceed(): void {
    if (this.#held || this.#pending.size === 0) {
      clearInterval(this.#heartbeat);
      this.#heartbeat = undefined;
      this.#silentBeats = 0;
      if (this.#link && !this.#link.isOpen) this.#dropLink();
      return;
    }
    for (const request of this.#queuedBulk) {
      if (this.#activeBulk.size >= maxBulkRequests) break;
      this.#queuedBulk.delete(request);
      this.#activeBulk.add(request);
      this.#send(request);
    }
    this.#heartbeat ??= setInterval(() => this.#onSilentBeat(), this.limits.requestTimeoutMs / beats);
    this.#link ??= new Link(this.#dial, Math.min(this.#fruitlessLinks ** 2, maxRedialDelayMs), {
      opened: () => this.#greet(),
      replied: (id, reply) => this.#onReply(id, reply),
      lost: (error) => this.#onLost(error),
    });
  }

  #dropLink(): void {
    this.#link?.close();
    this.#mutedLink?.close();
    this.#link = this.#mutedLink = undefined;
    this.#done = [];
  }

  /** The requests follow without waiting, so a new connection costs no round trip. */
  #greet(): void {
    const requests = [...this.#pending.values()].filter((request) => !this.#queuedBulk.has(request));
    this.#link?.send({
      id: helloId,
      ...baseGreeting,
      session: this.#name,
      resume: this.#greeted,
      pending: requests.map(({ id }) => id),
      positions: this.#greeted ? [] : this.#inherited.flat(),
      graceMs: this.limits.unreadGraceMs,
      retentionMs: this.limits.retentionMs,
    });
    for (const request of requests) this.#send(request);
  }

  #onReply(id: number, reply: Reply): void {
    const outcome = reply.has('error') ? guestError(reply) : reply;
    if (id === helloId) {
      if (outcome instanceof Error) throw outcome;
      this.#capabilities = capabilitiesIn(reply);
      return;
    }
    if (!this.#greeted) throw protocolError('it answered a request before the greeting');
    this.#fruitlessLinks = 0;
    this.#silentBeats = 0;
    this.#heartbeat?.refresh();
    const request = this.#pending.get(id);
    if (request) this.#settle(request, outcome);
  }

  #onLost(error: Error | undefined): void {
    this.#dropLink();
    this.#fruitlessLinks++;
    if (error) this.#failAll(error);
    else this.#proceed();
  }

  #onSilentBeat(): void {
    const beat = ++this.#silentBeats;
    if (beat === 1) {
      // The requests that it asks on behalf of get the same failure.
      optional(this.request('ping', {}, { requestTimeoutMs: 0 }));
    } else if (beat === 2) {
      // A capture kills a connection without closing it.
      this.#onLost(undefined);
    } else if (beat === beats) {
      this.#silentBeats = 0;
      this.#failAll(silence('ping', this.limits.requestTimeoutMs), ({ timeoutMs }) => timeoutMs === 0);
    }
  }
}

function silence(op: string, timeoutMs: number): VmforkError {
  const message = `The guest's agent did not answer "${op}" within ${timeoutMs} ms. The guest may be paused, hung or overloaded; if it is only slow, raise requestTimeoutMs.`;
  return new VmforkError('TIMEOUT', message, { timeoutMs });
}
