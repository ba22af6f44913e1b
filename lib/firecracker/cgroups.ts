import { randomBytes } from 'node:crypto';
import { mkdir, readdir, readFile, readlink, rmdir, writeFile } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { checkInteger, checkOptions, outOfRange, wrongType } from '../base/arguments.js';
import { closedError, hasCode, toVmforkError, VmforkError } from '../base/errors.js';
import { ignore } from '../base/waiting.js';

/** Limits on one VM's Firecracker process. */
export interface Limits {
  /** Processor time, in cores: 0.5 is half of one. */
  cpus?: number;
  /** The guest's touched memory and Firecracker's own, together. */
  memoryMiB?: number;
  /** Host processes and threads, not the guest's. */
  processes?: number;
}

export interface Cgroup extends AsyncDisposable {
  /** A process joins by writing to each of these. */
  readonly procsFiles: string[];
  wasOutOfMemory(): Promise<boolean>;
  /** For after the process has ended. */
  close(): Promise<void>;
}

/** All that is asked of /proc and the cgroup file systems, so that tests can play another kernel. */
export interface KernelFiles {
  read(path: string): Promise<string>;
  /** Never creates the file. */
  write(path: string, text: string): Promise<void>;
  list(dir: string): Promise<string[]>;
  readlink(path: string): Promise<string>;
  mkdir(dir: string): Promise<unknown>;
  rmdir(dir: string): Promise<void>;
}

type Controller = 'cpu' | 'memory' | 'pids';
type Setting = readonly [file: string, value: number | string, presence?: 'optional'];

/** The cgroup under which one controller's groups are made. */
interface Parent {
  dir: string;
  unified: boolean;
}

const realFiles: KernelFiles = {
  read: (path) => readFile(path, 'utf8'),
  write: (path, text) => writeFile(path, text, { flag: 'r+' }),
  list: (dir) => readdir(dir),
  readlink: (path) => readlink(path),
  mkdir,
  rmdir,
};

const controllers = { cpus: 'cpu', memoryMiB: 'memory', processes: 'pids' } as const;
const periodMicroseconds = 100_000;
const hostLeaf = 'vmfork-host';
const maxBusyAttempts = 50;
const remedy =
  'Run in a delegated cgroup (systemd-run --user --scope -p Delegate=yes COMMAND, without --user for root), ' +
  'as root on cgroup v1, or without limits.';

export function checkLimits(value: unknown): Limits {
  const { cpus, memoryMiB, processes } = checkOptions('limits', value as Limits, [
    'cpus',
    'memoryMiB',
    'processes',
  ]);
  const limits: Limits = {};
  if (cpus !== undefined) {
    const expected = 'a number from 0.01 to 4096';
    if (typeof cpus !== 'number') throw wrongType('limits.cpus', expected, cpus);
    if (!(cpus >= 0.01 && cpus <= 4096)) throw outOfRange('limits.cpus', expected, cpus);
    limits.cpus = cpus;
  }
  if (memoryMiB !== undefined) limits.memoryMiB = checkInteger('limits.memoryMiB', memoryMiB, 1, 2 ** 30);
  if (processes !== undefined) limits.processes = checkInteger('limits.processes', processes, 1, 2 ** 22);
  return limits;
}

/** Makes a cgroup for each VM, beneath this process's own. It touches nothing until the first `create`. */
export class Cgroups implements AsyncDisposable {
  readonly #files: KernelFiles;
  readonly #parents = new Map<Controller, Parent>();
  readonly #groups = new Set<Cgroup>();
  /** Groups are made one at a time, since the first may rearrange the parent. */
  #queue: Promise<unknown> = Promise.resolve();
  #closed = false;

  constructor(files: KernelFiles = realFiles) {
    this.#files = files;
  }

  async create(limits: Limits): Promise<Cgroup> {
    const checked = checkLimits(limits);
    if (this.#closed) throw closedError('set of cgroups');
    const creating = this.#queue.then(() => this.#create(checked));
    this.#queue = creating.catch(ignore);
    return creating;
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.#queue;
    const results = await Promise.allSettled(Array.from(this.#groups, (group) => group.close()));
    for (const result of results) if (result.status === 'rejected') throw result.reason;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #create(limits: Limits): Promise<Cgroup> {
    const files = this.#files;
    const group = new VmCgroup(files, () => this.#groups.delete(group));
    try {
      const name = `vmfork-${await identify(files, 'self')}-${randomBytes(6).toString('hex')}`;
      for (const [limit, value] of Object.entries(limits)) {
        const controller = controllers[limit as keyof Limits];
        const parent = this.#parents.get(controller) ?? (await prepareParent(files, controller));
        this.#parents.set(controller, parent);
        await group.limit(parent, name, controller, value);
      }
    } catch (error) {
      await group.close().catch(ignore);
      throw explain(error);
    }
    this.#groups.add(group);
    return group;
  }
}

class VmCgroup implements Cgroup {
  readonly #files: KernelFiles;
  readonly #onClosed: () => void;
  readonly #dirs = new Set<string>();
  #memoryEvents: string | undefined;
  #outOfMemory = false;

  constructor(files: KernelFiles, onClosed: () => void) {
    this.#files = files;
    this.#onClosed = onClosed;
  }

  get procsFiles(): string[] {
    return Array.from(this.#dirs, (dir) => join(dir, 'cgroup.procs'));
  }

  async limit(parent: Parent, name: string, controller: Controller, amount: number): Promise<void> {
    const dir = join(parent.dir, name);
    if (!this.#dirs.has(dir)) await this.#files.mkdir(dir);
    this.#dirs.add(dir);
    for (const [file, value, presence] of settingsFor(controller, amount, parent.unified)) {
      await this.#files.write(join(dir, file), String(value)).catch((error) => {
        if (presence === 'optional' && hasCode(error, 'ENOENT')) return;
        if (!hasCode(error, 'EINVAL')) throw error;
        const message = `The kernel refused ${value} for ${file}. Ask for no more than ${parent.dir} may use.`;
        throw new VmforkError('RESOURCE_LIMIT', message, { cause: error });
      });
    }
    if (controller !== 'memory') return;
    this.#memoryEvents = join(dir, parent.unified ? 'memory.events' : 'memory.oom_control');
  }

  /** The answer outlives the cgroup. */
  async wasOutOfMemory(): Promise<boolean> {
    const events = this.#memoryEvents ? await this.#files.read(this.#memoryEvents).catch(() => '') : '';
    this.#outOfMemory ||= /^oom_kill [1-9]/m.test(events);
    return this.#outOfMemory;
  }

  async close(): Promise<void> {
    await this.wasOutOfMemory();
    for (const dir of this.#dirs) {
      // A process that has just ended may hold its cgroup a moment longer.
      await retryWhileBusy(() => this.#files.rmdir(dir)).catch((error) => {
        if (hasCode(error, 'ENOENT')) return;
        if (!hasCode(error, 'EBUSY')) throw toVmforkError(error);
        const message = `The cgroup ${dir} still holds a process. End it, and close again.`;
        throw new VmforkError('INVALID_STATE', message, { cause: error, path: dir });
      });
    }
    this.#onClosed();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Swap is counted or forbidden, or else a memory limit would only make a VM slow. */
function settingsFor(controller: Controller, amount: number, unified: boolean): Setting[] {
  if (controller === 'pids') return [['pids.max', amount]];
  if (controller === 'cpu') {
    const quota = Math.round(amount * periodMicroseconds);
    if (unified) return [['cpu.max', `${quota} ${periodMicroseconds}`]];
    return [
      ['cpu.cfs_period_us', periodMicroseconds],
      ['cpu.cfs_quota_us', quota],
    ];
  }
  const bytes = amount * 2 ** 20;
  if (unified)
    return [
      ['memory.max', bytes],
      ['memory.swap.max', 0, 'optional'],
    ];
  // oom_control is inherited, and with the killer off a VM at its limit would hang.
  return [
    ['memory.limit_in_bytes', bytes],
    ['memory.memsw.limit_in_bytes', bytes, 'optional'],
    ['memory.oom_control', 0],
  ];
}

async function prepareParent(files: KernelFiles, controller: Controller): Promise<Parent> {
  const parent = await findOwnCgroup(files, controller);
  if (parent.unified) await enableForChildren(files, parent.dir, controller);
  await removeLeftovers(files, parent.dir);
  return parent;
}

async function findOwnCgroup(files: KernelFiles, controller: Controller): Promise<Parent> {
  const memberships = Array.from((await files.read('/proc/self/cgroup')).matchAll(/^\d+:([^:]*):(.*)$/gm));
  const legacy = memberships.find(([, names = '']) => names.split(',').includes(controller));
  const path = (legacy ?? memberships.find(([, names]) => names === ''))?.[2];
  const mounts = (await files.read('/proc/self/mountinfo')).matchAll(
    /^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$/gm,
  );
  // A later mount may hide an earlier one.
  for (const [, root = '', mountPoint = '', type, options = ''] of Array.from(mounts).reverse()) {
    const fits = legacy ? type === 'cgroup' && options.split(',').includes(controller) : type === 'cgroup2';
    if (!fits || path === undefined) continue;
    const inside = relative(unescapeMount(root), path);
    if (inside.split('/')[0] === '..') continue;
    const dir = join(unescapeMount(mountPoint), inside);
    return { dir: !legacy && basename(dir) === hostLeaf ? dirname(dir) : dir, unified: !legacy };
  }
  const message = `No mounted cgroup file system has the ${controller} controller. Mount one, or leave that limit out.`;
  throw new VmforkError('UNSUPPORTED', message, { controller });
}

function unescapeMount(field: string): string {
  return field.replace(/\\([0-7]{3})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8)));
}

/** In v2 only the root may both hold processes and limit children, so any others move into a leaf. */
async function enableForChildren(files: KernelFiles, dir: string, controller: Controller): Promise<void> {
  const words = async (file: string): Promise<string[]> =>
    (await files.read(join(dir, file))).match(/\S+/g) ?? [];
  if (!(await words('cgroup.controllers')).includes(controller)) {
    const message = `The cgroup ${dir} has not been given the ${controller} controller. ${remedy}`;
    throw new VmforkError('UNSUPPORTED', message, { controller, path: dir });
  }
  if ((await words('cgroup.subtree_control')).includes(controller)) return;
  const isRoot = !(await files.list(dir)).includes('cgroup.type');
  if (!isRoot) await files.mkdir(join(dir, hostLeaf)).catch(unless('EEXIST'));
  await retryWhileBusy(async () => {
    for (const pid of isRoot ? [] : await words('cgroup.procs')) {
      await files.write(join(dir, hostLeaf, 'cgroup.procs'), pid).catch(unless('ESRCH'));
    }
    // The kernel would accept cpu or pids beside a straggler, and then let nothing join the children.
    if (!isRoot && (await words('cgroup.procs')).length > 0) {
      throw Object.assign(new Error(`processes remain in ${dir}`), { code: 'EBUSY' });
    }
    await files.write(join(dir, 'cgroup.subtree_control'), `+${controller}`);
  });
}

/** Names a process for good: pids are reused, and mean nothing in another pid namespace. */
async function identify(files: KernelFiles, pid: string): Promise<string> {
  const namespace = (await files.readlink('/proc/self/ns/pid')).replace(/\D/g, '');
  const stat = await files.read(`/proc/${pid}/stat`);
  const startTime = stat.slice(stat.lastIndexOf(')') + 2).split(' ')[19];
  return `${namespace}-${Number.parseInt(stat, 10)}-${startTime}`;
}

async function removeLeftovers(files: KernelFiles, dir: string): Promise<void> {
  const [ownNamespace] = (await identify(files, 'self')).split('-');
  for (const name of await files.list(dir)) {
    const [, owner, namespace, pid = ''] = /^vmfork-((\d+)-(\d+)-\d+)-[0-9a-f]+$/.exec(name) ?? [];
    if (namespace !== ownNamespace) continue;
    const current = await identify(files, pid).catch(unless('ENOENT', 'ESRCH'));
    if (current !== owner) await files.rmdir(join(dir, name)).catch(ignore);
  }
}

async function retryWhileBusy(action: () => Promise<void>): Promise<void> {
  for (let attempt = 1; ; attempt++) {
    try {
      return await action();
    } catch (error) {
      if (!hasCode(error, 'EBUSY') || attempt === maxBusyAttempts) throw error;
      await sleep(20);
    }
  }
}

function unless(...harmless: string[]): (error: unknown) => void {
  return (error) => {
    if (!hasCode(error, ...harmless)) throw error;
  };
}

function explain(error: unknown): Error {
  if (!hasCode(error, 'EACCES', 'EPERM', 'EROFS', 'EBUSY')) return toVmforkError(error);
  const { message, path } = error as NodeJS.ErrnoException;
  const code = hasCode(error, 'EBUSY') ? 'UNSUPPORTED' : 'PERMISSION_DENIED';
  return new VmforkError(code, `Limits need a cgroup that this process may divide (${message}). ${remedy}`, {
    cause: error,
    path,
  });
}
