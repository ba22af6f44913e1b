import { readFile, writeFile } from 'node:fs/promises';
import { unless } from '../../base/errors.js';

export interface LogEntry {
  timestamp: string;
  level: 'info' | 'warn' | 'error';
  message: string;
}

const maxLineLength = 4096;
const maxOutputLines = 10_000;
const maxOutputLength = 2 ** 20;

/** Entries are only ever added, so that a client's offset holds. */
export class BuildLog {
  readonly entries: LogEntry[] = [];
  readonly #unfinished = { stdout: '', stderr: '' };
  #outputLines = 0;
  #outputLength = 0;

  static async read(path: string): Promise<LogEntry[]> {
    return JSON.parse((await readFile(path, 'utf8').catch(unless('ENOENT'))) ?? '[]');
  }

  add(level: LogEntry['level'], message: string): void {
    for (const stream of ['stdout', 'stderr'] as const) this.addOutput('\n', stream);
    this.#push(level, message);
  }

  addOutput(text: string, stream: 'stdout' | 'stderr'): void {
    const lines = (this.#unfinished[stream] + text).split(/[\r\n]/);
    this.#unfinished[stream] = (lines.pop() as string).slice(0, maxLineLength);
    for (const line of lines) {
      if (line === '' || this.#isFull) continue;
      this.#push('info', line);
      this.#outputLines++;
      this.#outputLength += Math.min(line.length, maxLineLength);
      if (this.#isFull) this.#push('warn', 'The log is full. What commands print from here on is left out.');
    }
  }

  save(path: string): Promise<void> {
    return writeFile(path, JSON.stringify(this.entries), { mode: 0o600 });
  }

  get #isFull(): boolean {
    return this.#outputLines >= maxOutputLines || this.#outputLength >= maxOutputLength;
  }

  #push(level: LogEntry['level'], message: string): void {
    this.entries.push({
      timestamp: new Date().toISOString(),
      level,
      message: message.slice(0, maxLineLength),
    });
  }
}
