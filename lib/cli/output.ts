import { hasCode, toVmforkError } from '../base/errors.js';
import { clip, plain, plainLines, toJson } from './text.js';

const colours = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33, cyan: 36 } as const;
const frames = '⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏';
const frameMs = 100;
const quietFrames = 3;
const clearLine = '\r\x1b[K';

export type Colour = keyof typeof colours;
export type Paint = (colour: Colour, text: string) => string;

/** Results go to stdout, and messages and progress to stderr. */
export class Output {
  readonly isJson: boolean;
  /** For text that goes to stdout. */
  readonly paint: Paint = (colour, text) => (wantsColour() ? `\x1b[${colours[colour]}m${text}\x1b[0m` : text);
  readonly #onClosed: () => void;
  #progress = '';
  #spinner: NodeJS.Timeout | undefined;
  #isDrawn = false;

  constructor(isJson: boolean, onClosed: () => void) {
    this.isJson = isJson;
    this.#onClosed = onClosed;
  }

  /** Prints the value with --json, and otherwise the lines, which must be safe for a terminal. */
  async result(value: unknown, lines: readonly string[] | (() => readonly string[])): Promise<void> {
    this.endProgress();
    const shown = this.isJson ? [toJson(value, 2)] : typeof lines === 'function' ? lines() : lines;
    if (shown.length > 0) await this.write(`${shown.join('\n')}\n`);
  }

  /** Passes bytes on as they are. A reader that has left is no error, but ends the command. */
  write(data: string | Uint8Array, stream: NodeJS.WriteStream = process.stdout): Promise<void> {
    this.#erase();
    return new Promise((resolve, reject) => {
      stream.write(data, (error) => {
        if (error && !hasCode(error, 'EPIPE', 'ERR_STREAM_DESTROYED')) return reject(toVmforkError(error));
        if (error && stream === process.stdout) this.#onClosed();
        resolve();
      });
    });
  }

  note(text: string): void {
    this.#erase();
    process.stderr.write(`${plainLines(text)}\n`);
  }

  /** A note that --json leaves out, since the result says the same. */
  remark(text: string): void {
    if (!this.isJson) this.note(text);
  }

  /** On a terminal, shows what is going on once it has taken a while. */
  progress(text: string): void {
    this.#progress = plain(text);
    if (this.#spinner || !process.stderr.isTTY || process.env.TERM === 'dumb') return;
    let frame = 0;
    this.#spinner = setInterval(() => {
      if (++frame < quietFrames) return;
      const seconds = Math.floor((frame * frameMs) / 1000);
      const line = `${frames[frame % frames.length]} ${this.#progress} (${seconds} s)`;
      process.stderr.write(clearLine + clip(line, (process.stderr.columns || 80) - 1));
      this.#isDrawn = true;
    }, frameMs).unref();
  }

  endProgress(): void {
    clearInterval(this.#spinner);
    this.#spinner = undefined;
    this.#erase();
  }

  #erase(): void {
    if (this.#isDrawn) process.stderr.write(clearLine);
    this.#isDrawn = false;
  }
}

function wantsColour(): boolean {
  const { NO_COLOR, FORCE_COLOR, TERM } = process.env;
  if (NO_COLOR) return false;
  return FORCE_COLOR ? FORCE_COLOR !== '0' : process.stdout.isTTY === true && TERM !== 'dumb';
}
