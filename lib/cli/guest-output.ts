// Three ways to show what a guest's command prints.
import type { StreamName } from './guest-command.js';
import type { Output } from './output.js';
import { displayable, plain } from './text.js';

export interface GuestOutput {
  write(bytes: Buffer, stream: StreamName): Promise<void>;
  /** Gives what belongs in the result. */
  end(): Promise<object>;
}

const newline = Buffer.from('\n');
const maxLineBytes = 2 ** 20;
const maxCollectedBytes = 2 ** 24;

/** Byte for byte. */
export class Passed implements GuestOutput {
  readonly #output: Output;

  constructor(output: Output) {
    this.#output = output;
  }

  write(bytes: Buffer, stream: StreamName): Promise<void> {
    return this.#output.write(bytes, process[stream]);
  }

  async end(): Promise<object> {
    return {};
  }
}

/** Whole lines, each after the name of its VM. On a terminal, no guest can write over another's. */
export class Prefixed implements GuestOutput {
  readonly #output: Output;
  readonly #prefix: string;
  readonly #unfinished: Record<StreamName, Buffer> = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };

  constructor(output: Output, label: string) {
    this.#output = output;
    this.#prefix = `${plain(label)} | `;
  }

  write(bytes: Buffer, stream: StreamName): Promise<void> {
    let rest = Buffer.concat([this.#unfinished[stream], bytes]);
    const lines: Buffer[] = [];
    for (let at = rest.indexOf(newline); at >= 0; at = rest.indexOf(newline)) {
      lines.push(rest.subarray(0, at));
      rest = rest.subarray(at + 1);
    }
    const isTooLong = rest.length > maxLineBytes;
    this.#unfinished[stream] = isTooLong ? Buffer.alloc(0) : rest;
    return this.#print(isTooLong ? [...lines, rest] : lines, stream);
  }

  async end(): Promise<object> {
    for (const stream of ['stdout', 'stderr'] as const) {
      if (this.#unfinished[stream].length > 0) await this.#print([this.#unfinished[stream]], stream);
    }
    return {};
  }

  async #print(lines: readonly Buffer[], name: StreamName): Promise<void> {
    if (lines.length === 0) return;
    const stream = process[name];
    const prefix = Buffer.from(name === 'stdout' ? this.#output.paint('cyan', this.#prefix) : this.#prefix);
    const shown = stream.isTTY ? lines.map((line) => Buffer.from(displayable(line.toString()))) : lines;
    await this.#output.write(Buffer.concat(shown.flatMap((line) => [prefix, line, newline])), stream);
  }
}

/** As text, for --json. Only the first 16 MiB of each stream are kept. */
export class Collected implements GuestOutput {
  readonly #chunks: Record<StreamName, Buffer[]> = { stdout: [], stderr: [] };
  readonly #bytes: Record<StreamName, number> = { stdout: 0, stderr: 0 };

  async write(bytes: Buffer, stream: StreamName): Promise<void> {
    const room = maxCollectedBytes - this.#bytes[stream];
    if (room > 0) this.#chunks[stream].push(bytes.subarray(0, room));
    this.#bytes[stream] += bytes.length;
  }

  async end(): Promise<object> {
    const [stdout, stderr] = [this.#chunks.stdout, this.#chunks.stderr].map((all) =>
      Buffer.concat(all).toString(),
    );
    const truncated = Object.values(this.#bytes).some((bytes) => bytes > maxCollectedBytes);
    return { stdout, stderr, ...(truncated && { truncated }) };
  }
}
