// The host's end of the line protocol that native/testing/probe/serial.hpp describes.
import { randomInt } from 'node:crypto';
import type { Duplex } from 'node:stream';
import { VmforkError } from '../base/errors.js';
import { abortable, deferred, Semaphore, throwIfAborted, withTimeout } from '../base/waiting.js';

export interface Command {
  /** The method's name, for messages. */
  name: string;
  letter: string;
  numbers?: readonly number[];
  /** The largest value allowed for each number of the reply. */
  limits?: readonly number[];
  /** The VM's end is the answer. */
  endsVm?: boolean;
  signal: AbortSignal | undefined;
}

const maxReplyLength = 600;
const tagCount = 64 ** 3;

// One sequence for all probes, so that a child never takes a reply to its parent for its own.
// The random start does the same for a snapshot that another process made.
let lastTag = randomInt(tagCount);

export class Channel {
  readonly #console: Duplex;
  readonly #timeoutMs: number;
  readonly #turns = new Semaphore(1);
  #hasExited = false;
  #onExit: (() => void) | undefined;

  constructor(console: Duplex, exited: PromiseLike<unknown> | undefined, timeoutMs: number) {
    this.#console = console;
    this.#timeoutMs = timeoutMs;
    const noteExit = (): void => {
      this.#hasExited = true;
      this.#onExit?.();
    };
    exited?.then(noteExit, noteExit);
  }

  /** Runs the command after all earlier ones, and gives the numbers of its reply. */
  call(command: Command): Promise<number[]> {
    return this.#turns.run(() => this.#exchange(command), command.signal);
  }

  async #exchange(command: Command): Promise<number[]> {
    throwIfAborted(command.signal);
    const stream = this.#console;
    if (this.#hasExited || stream.destroyed || stream.readableEnded || stream.writableEnded) {
      throw endedError(command);
    }
    const tag = nextTag();
    const reply = deferred<string>();
    const onData = replyFinder(tag, reply.resolve);
    const onEnd = (cause?: unknown): void => {
      if (command.endsVm) reply.resolve('');
      else reply.reject(endedError(command, cause instanceof Error ? cause : undefined));
    };
    this.#onExit = onEnd;
    stream.on('data', onData).on('end', onEnd).on('close', onEnd).on('error', onEnd).resume();
    try {
      stream.write(`@${tag}${command.letter}${formatNumbers(command.numbers ?? [])}\n`);
      const complain = (): string =>
        `The probe guest did not answer ${command.name}() within ${this.#timeoutMs} ms. ` +
        'Check that the VM is running, or raise timeoutMs.';
      return parseReply(
        command,
        await withTimeout(abortable(reply.promise, command.signal), this.#timeoutMs, complain),
      );
    } finally {
      reply.resolve(''); // after a timeout, this takes the listener off the signal
      this.#onExit = undefined;
      stream.off('data', onData).off('end', onEnd).off('close', onEnd).off('error', onEnd);
    }
  }
}

function nextTag(): string {
  lastTag = (lastTag + 1) % tagCount;
  const bytes = Buffer.alloc(3);
  bytes.writeUIntBE(lastTag, 0, 3);
  return bytes.toString('base64url').slice(1);
}

function formatNumbers(numbers: readonly number[]): string {
  return numbers
    .map((number) => (number === 0 ? '' : number.toString(36)))
    .join(' ')
    .trimEnd();
}

/** Gives a listener that skips all text but the tagged reply, and holds a bounded amount of it. */
function replyFinder(tag: string, found: (reply: string) => void): (chunk: Buffer | string) => void {
  const marker = `=${tag}`;
  let text = '';
  return (chunk) => {
    text += chunk.toString('latin1');
    const start = text.indexOf(marker);
    text = text.slice(start < 0 ? 1 - marker.length : start).slice(0, maxReplyLength);
    if (start < 0) return;
    const end = text.indexOf('\n');
    if (end >= 0) found(text.slice(marker.length, end));
    else if (text.length === maxReplyLength) found(text);
  };
}

function parseReply(command: Command, reply: string): number[] {
  const isRefusal = reply.startsWith('!');
  const limits = isRefusal ? [Number.MAX_SAFE_INTEGER, Number.MAX_SAFE_INTEGER] : (command.limits ?? []);
  const fields = reply === '' && limits.length === 0 ? [] : reply.slice(isRefusal ? 1 : 0).split(' ');
  const numbers = fields.map((field) =>
    /^[0-9a-z]{0,11}$/.test(field) ? Number.parseInt(`0${field}`, 36) : NaN,
  );
  const isValid =
    numbers.length === limits.length && numbers.every((number, index) => number <= (limits[index] ?? 0));
  if (!isValid) throw protocolError(command, reply);
  if (isRefusal) throw refusalError(command, numbers) ?? protocolError(command, reply);
  return numbers;
}

function refusalError({ name }: Command, [refusal, bytes]: number[]): Error | undefined {
  switch (refusal) {
    case 2:
      return new RangeError(`The range of ${name}() must lie within the arena, which has ${bytes} bytes.`);
    case 3:
      return new VmforkError('UNSUPPORTED', `${name}() needs a balloon device. Boot the VM with one.`);
    case 4:
      return new VmforkError('INVALID_STATE', `${name}() has nothing to check. Call startWriter() first.`);
    case 5:
      return bytes === 0
        ? new VmforkError(
            'UNSUPPORTED',
            `${name}() found no such disk. Boot the VM with a drive of 4 KiB or more.`,
          )
        : new RangeError(`${name}() needs more of the disk than its ${bytes} bytes.`);
    case 6:
      return new VmforkError(
        'SYSTEM_ERROR',
        `The disk failed ${name}(). Check that the drive is writable and that its file system has room.`,
      );
    default:
      return undefined;
  }
}

function protocolError({ name }: Command, reply: string): VmforkError {
  const shown = JSON.stringify(reply.slice(0, 60));
  const message = `The guest answered ${name}() with ${shown}. Check that it is this version's probe guest.`;
  return new VmforkError('GUEST_PROTOCOL', message, { reply });
}

function endedError({ name }: Command, cause?: Error): VmforkError {
  return new VmforkError('FIRECRACKER_EXITED', `The VM or its console ended before ${name}() was answered.`, {
    cause,
  });
}
