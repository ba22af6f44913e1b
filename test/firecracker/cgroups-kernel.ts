// A kernel with cgroup v2, in memory: the rules of its admin guide that matter to vmfork.
import { basename, dirname } from 'node:path';
import type { KernelFiles } from '#lib/firecracker/own-cgroup.js';
import { fakeTool } from '../base/fake-tool.js';

export const mountPoint = '/cgroup two';
const controllerFiles: Record<string, string[]> = {
  cpu: ['cpu.max'],
  memory: ['memory.max', 'memory.events', 'memory.oom.group'],
  pids: ['pids.max'],
};

function fail(code: string, path: string): never {
  throw Object.assign(new Error(`${code}: ${path}`), { code, path });
}

/** A systemctl that knows only these command lines. */
export function fakeSystemctl(answers: Record<string, string>): void {
  const cases = Object.entries(answers).map(([line, answer]) => `'${line}') echo ${answer};;`);
  fakeTool('systemctl', `case "$*" in ${cases.join(' ')} *) echo no bus >&2; exit 1;; esac`);
}

export class UnifiedKernel implements KernelFiles {
  /** The controllers that each cgroup hands to its children. */
  readonly subtrees = new Map<string, string[]>([[mountPoint, []]]);
  readonly values = new Map<string, string>();
  /** The cgroup of each process. Process 100 is the one under test. */
  readonly processes = new Map<number, string>();
  /** Only this subtree may be changed. */
  delegated = mountPoint;
  hasSystemd = false;

  constructor(own: string, given = Object.keys(controllerFiles)) {
    for (let dir = own; dir !== mountPoint; dir = dirname(dir)) this.subtrees.set(dirname(dir), given);
    this.subtrees.set(own, []);
    this.processes.set(100, own);
  }

  async read(path: string): Promise<string> {
    if (path === '/proc/self/cgroup')
      return `0::${this.processes.get(100)?.slice(mountPoint.length) || '/'}\n`;
    if (path === '/proc/self/mountinfo')
      return '30 20 0:26 / /cgroup\\040two rw shared:4 - cgroup2 cgroup2 rw\n';
    const dir = dirname(path);
    if (path.startsWith('/proc/')) {
      const pid = Number(basename(dir).replace('self', '100'));
      return this.processes.has(pid) ? `${pid} (a) b) S ${'0 '.repeat(18)}555 0\n` : fail('ENOENT', path);
    }
    if (!(await this.list(dir)).includes(basename(path))) fail('ENOENT', path);
    if (path.endsWith('/cgroup.procs')) return this.#members(dir).join('\n');
    if (path.endsWith('/cgroup.controllers')) return this.#controllers(dir).join(' ');
    if (path.endsWith('/cgroup.subtree_control')) return this.subtrees.get(dir)?.join(' ') ?? '';
    return this.values.get(path) ?? '';
  }

  async write(path: string, text: string): Promise<void> {
    await this.read(path);
    this.#checkAccess(path);
    const dir = dirname(path);
    const subtree = this.subtrees.get(dir) ?? [];
    if (path.endsWith('/cgroup.procs')) {
      if (subtree.length > 0) fail('EBUSY', path);
      this.processes.set(Number(text), dir);
    } else if (path.endsWith('/cgroup.subtree_control')) {
      if (dir !== mountPoint && this.#members(dir).length > 0) fail('EBUSY', path);
      this.subtrees.set(dir, [...subtree, text.slice(1)]);
    } else this.values.set(path, text);
  }

  async list(dir: string): Promise<string[]> {
    if (dir === '/run/systemd/system' && this.hasSystemd) return [];
    if (!this.subtrees.has(dir)) fail('ENOENT', dir);
    const children = [...this.subtrees.keys()].filter((path) => dirname(path) === dir);
    const limits = this.#controllers(dir).flatMap((name) => controllerFiles[name] ?? []);
    return [
      ...['cgroup.procs', 'cgroup.controllers', 'cgroup.subtree_control'],
      ...(dir === mountPoint ? [] : ['cgroup.type', ...limits]),
      ...children.map((path) => basename(path)),
    ];
  }

  async readlink(): Promise<string> {
    return 'pid:[7]';
  }

  async mkdir(dir: string): Promise<void> {
    this.#checkAccess(dir);
    if (this.subtrees.has(dir)) fail('EEXIST', dir);
    this.subtrees.set(dir, []);
  }

  async rmdir(dir: string): Promise<void> {
    if (this.#members(dir).length > 0) fail('EBUSY', dir);
    if (!this.subtrees.delete(dir)) fail('ENOENT', dir);
  }

  #checkAccess(path: string): void {
    if (!path.startsWith(`${this.delegated}/`)) fail('EACCES', path);
  }

  #members(dir: string): number[] {
    return [...this.processes].filter(([, home]) => home === dir).map(([pid]) => pid);
  }

  #controllers(dir: string): string[] {
    return this.subtrees.get(dirname(dir)) ?? Object.keys(controllerFiles);
  }
}
