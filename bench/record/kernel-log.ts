// The host kernel's own log of Firecracker's page faults and disk requests, in one order, through tracefs.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { pageBytes } from '../guest.js';

export type KernelEvent = { thread: number; isWrite: boolean } & (
  | { type: 'fault'; address: number }
  | { type: 'request'; offset: number; bytes: number }
);

const group = `vmfork_${process.pid}`;
const bufferKiB = 32_768;
const faultFlagWrite = 1;
const maxThreadName = 15;
const calls = ['lseek', 'read', 'write'].map((name) => `syscalls/sys_enter_${name}`);

/** It changes settings of the whole host, and puts them back when it is disposed of. */
export class KernelLog implements Disposable {
  readonly #undo: (() => void)[] = [];
  #instance = '';

  constructor(firecracker: string) {
    try {
      this.#start(firecracker);
    } catch (error) {
      this[Symbol.dispose]();
      throw error;
    }
  }

  stop(): KernelEvent[] {
    this.#set('tracing_on', 0);
    for (const cpu of fs.readdirSync(join(this.#instance, 'per_cpu'))) {
      const stats = fs.readFileSync(join(this.#instance, 'per_cpu', cpu, 'stats'), 'utf8');
      if (/(overrun|dropped events): [1-9]/.test(stats)) throw new Error('The kernel lost events.');
    }
    return parse(fs.readFileSync(join(this.#instance, 'trace'), 'utf8'));
  }

  [Symbol.dispose](): void {
    for (const undo of this.#undo.splice(0).reverse()) undo();
  }

  #start(firecracker: string): void {
    // Otherwise one read fault also maps 15 neighbours, whose first reads would go unseen.
    const faultAround = join(this.#mount('debugfs'), 'fault_around_bytes');
    const usual = fs.readFileSync(faultAround);
    fs.writeFileSync(faultAround, `${pageBytes}`);
    this.#undo.push(() => fs.writeFileSync(faultAround, usual));

    // The faults of KVM, of Firecracker's devices and of its system calls all pass through this function.
    const tracefs = this.#mount('tracefs');
    const probes = join(tracefs, 'kprobe_events');
    fs.appendFileSync(probes, `p:${group}/fault handle_mm_fault address=$arg2:u64 flags=$arg3:u32\n`);
    this.#undo.push(() => fs.appendFileSync(probes, `-:${group}/fault\n`));

    this.#instance = join(tracefs, 'instances', group);
    fs.mkdirSync(this.#instance);
    this.#undo.push(() => fs.rmdirSync(this.#instance));
    this.#set('buffer_size_kb', bufferKiB);
    // The default clock does not order the events of different processors.
    this.#set('trace_clock', 'mono');
    const threads = `comm == "${basename(firecracker).slice(0, maxThreadName)}" || comm ~ "fc_*"`;
    for (const event of [`${group}/fault`, ...calls]) {
      this.#set(`events/${event}/filter`, threads);
      this.#set(`events/${event}/enable`, 1);
    }
  }

  #mount(type: string): string {
    const dir = fs.mkdtempSync(join(tmpdir(), `vmfork-${type}-`));
    this.#undo.push(() => fs.rmdirSync(dir));
    execFileSync('mount', ['-t', type, type, dir]);
    this.#undo.push(() => execFileSync('umount', [dir]));
    return dir;
  }

  #set(file: string, value: string | number): void {
    fs.writeFileSync(join(this.#instance, file), `${value}`);
  }
}

/** Firecracker serves a request to a drive with a seek and then one read or write. It seeks in nothing else. */
function parse(log: string): KernelEvent[] {
  const events: KernelEvent[] = [];
  const seeks = new Map<string, number>();
  for (const [, id, text = ''] of log.matchAll(/-(\d+) +\[\d+\] [^:]+: (.*)/g)) {
    const thread = Number(id);
    const [, address, flags] = /^fault: .* address=(\d+) flags=(\d+)/.exec(text) ?? [];
    if (address) {
      const isWrite = (Number(flags) & faultFlagWrite) !== 0;
      events.push({ type: 'fault', thread, address: Number(address), isWrite });
      continue;
    }
    const [, call, fd, second = '', third = ''] =
      /^sys_(\w+)\(fd: (\w+), \w+: (\w+), \w+: (\w+)\)/.exec(text) ?? [];
    if (!call) throw new Error(`The kernel logged an unknown event: ${text}`);
    const file = `${thread} ${fd}`;
    const offset = seeks.get(file);
    seeks.delete(file);
    const last = Number.parseInt(third, 16);
    if (call === 'lseek' && last === 0) seeks.set(file, Number.parseInt(second, 16));
    if (call !== 'lseek' && offset !== undefined)
      events.push({ type: 'request', thread, offset, bytes: last, isWrite: call === 'write' });
  }
  return events;
}
