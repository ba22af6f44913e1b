// The steps that contract tests share. Whatever they start ends with the running test.
import { spawn } from 'node:child_process';
import { on } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished, vi } from 'vitest';
import { arenaFileOffset, Probe, probeGuest } from 'vmfork/testing';
import { atEnd } from '../lifetime.js';
import { type HandStarted, type StartOptions, startByHand } from './by-hand.js';

export const page = 4096;
export const mib = 2 ** 20;

export interface TestVm extends HandStarted {
  probe: Probe;
  /** Sends a request that must succeed, and gives the reply's body. */
  must(method: string, path: string, body?: unknown): Promise<Record<string, unknown> | undefined>;
  /** Sends a request that must be refused, and gives the fault_message. */
  refusal(method: string, path: string, body?: unknown): Promise<string>;
}

export interface BootOptions extends StartOptions {
  memoryMiB?: number;
  vcpus?: number;
  track?: boolean;
  /** Bodies to PUT before the start, by path. */
  devices?: Record<string, unknown>;
}

export interface SnapshotFiles {
  snapshot_path: string;
  mem_file_path: string;
}

export interface HandlerEvent {
  event: 'listening' | 'handshake' | 'fault' | 'remove' | 'closed';
  offset: number;
  length: number;
  regions: { base_host_virt_addr: number; size: number; offset: number }[];
  blocking: boolean;
  /** Whether the handler may use process_vm_readv on the VM. */
  readable: boolean;
  features: number;
}

export interface Handler {
  backend: { backend_type: 'Uffd'; backend_path: string };
  seen(event: HandlerEvent['event']): HandlerEvent[];
  first(event: HandlerEvent['event']): Promise<HandlerEvent>;
}

export const balloon = { '/balloon': { amount_mib: 0, deflate_on_oom: false } };
export const paused = { state: 'Paused' };
export const resumed = { state: 'Resumed' };
export const instanceStart = { action_type: 'InstanceStart' };

export function scratchDir(): string {
  const dir = mkdtempSync(join(tmpdir(), 'vmfork-contract-'));
  atEnd(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

export function eventually<Value>(check: () => Value | Promise<Value>): Promise<Value> {
  return vi.waitFor(check, { timeout: 60_000, interval: 5 });
}

export async function start(binary: string, options?: StartOptions): Promise<TestVm> {
  const vm = await startByHand(binary, options);
  onTestFinished(vm.close);
  return {
    ...vm,
    probe: new Probe(vm),
    async must(method, path, body) {
      const reply = await vm.request(method, path, body);
      expect(reply.status, JSON.stringify(reply.body)).toBe(method === 'GET' ? 200 : 204);
      return reply.body;
    },
    async refusal(method, path, body) {
      const reply = await vm.request(method, path, body);
      expect(reply).toEqual({ status: 400, body: { fault_message: expect.any(String) } });
      return String(reply.body?.fault_message);
    },
  };
}

/** Tries a load that must fail and take the process with it, and gives the fault_message. */
export async function failedLoad(vm: TestVm, body: object): Promise<string> {
  const message = await vm.refusal('PUT', '/snapshot/load', body);
  expect(await vm.exited).toEqual({ code: 1, signal: null });
  return message;
}

export async function configure(vm: TestVm, options: BootOptions = {}): Promise<void> {
  const { memoryMiB = 8, vcpus = 1, track = false, devices = {} } = options;
  await vm.must('PUT', '/boot-source', {
    kernel_image_path: probeGuest.kernel,
    boot_args: probeGuest.bootArgs,
  });
  await vm.must('PUT', '/machine-config', {
    vcpu_count: vcpus,
    mem_size_mib: memoryMiB,
    track_dirty_pages: track,
  });
  for (const [path, body] of Object.entries(devices)) await vm.must('PUT', path, body);
}

export async function boot(binary: string, options: BootOptions = {}): Promise<TestVm> {
  const vm = await start(binary, options);
  await configure(vm, options);
  await vm.must('PUT', '/actions', instanceStart);
  let printed = '';
  for await (const [chunk] of on(vm.console, 'data', { close: ['end'] })) {
    printed += chunk;
    if (printed.includes(`${probeGuest.ready}\n`)) return vm;
  }
  throw new Error(`The guest ended after printing ${JSON.stringify(printed)}.`);
}

export function newFiles(): SnapshotFiles {
  const dir = scratchDir();
  return { snapshot_path: join(dir, 'vmstate'), mem_file_path: join(dir, 'memory') };
}

/** Pauses, takes the snapshot and resumes. */
export async function snapshot(
  vm: TestVm,
  type: 'Full' | 'Diff',
  files = newFiles(),
): Promise<SnapshotFiles> {
  await vm.must('PATCH', '/vm', paused);
  await vm.must('PUT', '/snapshot/create', { snapshot_type: type, ...files });
  await vm.must('PATCH', '/vm', resumed);
  return files;
}

/** The pages of the arena that a Diff writes, found by having it merge into a file of marked pages. */
export async function pagesOfDiff(vm: TestVm, memoryMiB = 8): Promise<number[]> {
  const files = newFiles();
  const marked = Buffer.alloc(page, 0xee);
  writeFileSync(files.mem_file_path, Buffer.alloc(memoryMiB * mib, marked));
  await snapshot(vm, 'Diff', files);
  const arena = readFileSync(files.mem_file_path).subarray(arenaFileOffset);
  const pages = Array.from({ length: arena.length / page }, (_, index) => index);
  return pages.filter((index) => !marked.equals(arena.subarray(index * page, (index + 1) * page)));
}

export function newDisk(bytes = mib): string {
  const path = join(scratchDir(), 'disk');
  writeFileSync(path, Buffer.alloc(bytes));
  return path;
}

export function drive(id: string, path: string, more: object = {}): Record<string, object> {
  return { [`/drives/${id}`]: { drive_id: id, path_on_host: path, is_root_device: false, ...more } };
}

export function loadBody(files: SnapshotFiles, changes: object = {}): object {
  const mem_backend = { backend_type: 'File', backend_path: files.mem_file_path };
  return { snapshot_path: files.snapshot_path, mem_backend, resume_vm: true, ...changes };
}

export async function restore(
  binary: string,
  files: SnapshotFiles,
  changes?: object,
  options?: StartOptions,
): Promise<TestVm> {
  const vm = await start(binary, options);
  await vm.must('PUT', '/snapshot/load', loadBody(files, changes));
  return vm;
}

/** Serves one Uffd load from the snapshot's memory file. */
export async function serve(files: SnapshotFiles): Promise<Handler> {
  const backend_path = join(scratchDir(), 'uffd.sock');
  const script = fileURLToPath(new URL('uffd-handler.py', import.meta.url));
  const child = spawn('python3', ['-S', script, backend_path, files.mem_file_path], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  onTestFinished(() => void child.kill('SIGKILL'));
  const events: HandlerEvent[] = [];
  createInterface(child.stdout).on('line', (line) => events.push(JSON.parse(line)));
  const seen: Handler['seen'] = (wanted) => events.filter(({ event }) => event === wanted);
  const first: Handler['first'] = (wanted) =>
    eventually(() => seen(wanted)[0] ?? expect.unreachable(`The handler reported no ${wanted}.`));
  await first('listening');
  return { backend: { backend_type: 'Uffd', backend_path }, seen, first };
}
