import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { checkInteger, checkOptions, outOfRange, wrongType } from '../base/arguments.js';
import { reporting } from '../base/diagnostics.js';
import { hasCode, toVmforkError, unless, VmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { ended, Semaphore } from '../base/waiting.js';
import {
  type Controller,
  findOwnCgroup,
  hostLeaf,
  type KernelFiles,
  type OwnCgroup,
  realFiles,
} from './own-cgroup.js';
import { findOwnUnit, unitProperty } from './systemd.js';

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
  /** Whether the kernel killed a process at this cgroup's own limit, and not for want of memory above it. */
  wasOutOfMemory(): Promise<boolean>;
  /** For after the process has ended. */
  close(): Promise<void>;
}

type Setting = readonly [file: string, value: number | string, presence?: 'optional'];

interface MemoryLimit {
  dir: string;
  unified: boolean;
  bytes: number;
}

const controllers = { cpus: 'cpu', memoryMiB: 'memory', processes: 'pids' } as const;
const periodMicroseconds = 100_000;
const maxBusyAttempts = 50;
/** The kernel kills for a charge of up to eight pages, so usage may stop that far short of the limit. */
const largestChargeBytes = 8 * 4096;
const remedy =
  'Run in a delegated cgroup (Delegate=yes in a service, or systemd-run --user --scope -p Delegate=yes COMMAND; ' +
  'root, which cgroup v1 needs, leaves out --user), or without limits.';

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
  readonly #parents = new Map<Controller, OwnCgroup>();
  readonly #groups = new Set<Cgroup>();
  /** Groups are made one at a time, since the first may rearrange the parent. */
  readonly #turn = new Semaphore(1);
  readonly #scope = new Scope('set of cgroups');

  constructor(files: KernelFiles = realFiles) {
    this.#files = files;
  }

  async create(limits: Limits): Promise<Cgroup> {
    const checked = checkLimits(limits);
    return this.#scope.finish(() => this.#turn.run(() => this.#create(checked)));
  }

  async close(): Promise<void> {
    await this.#scope.close();
    const closings = Array.from(this.#groups, (group) => group.close());
    await Promise.all(closings.map(ended));
    await Promise.all(closings);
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
      await group.close().catch(reporting('removing a cgroup'));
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
  #memory: MemoryLimit | undefined;
  #outOfMemory = false;

  constructor(files: KernelFiles, onClosed: () => void) {
    this.#files = files;
    this.#onClosed = onClosed;
  }

  get procsFiles(): string[] {
    return Array.from(this.#dirs, (dir) => join(dir, 'cgroup.procs'));
  }

  async limit(parent: OwnCgroup, name: string, controller: Controller, amount: number): Promise<void> {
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
    if (controller === 'memory') this.#memory = { dir, unified: parent.unified, bytes: amount * 2 ** 20 };
  }

  /** The answer outlives the cgroup. */
  async wasOutOfMemory(): Promise<boolean> {
    if (!this.#memory) return false;
    if (await killedAtLimit(this.#files, this.#memory).catch(reporting("reading a cgroup's memory events"))) {
      this.#outOfMemory = true;
    }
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

/** `oom_kill` counts the victims of every OOM killer, so it takes a second sign that this limit was the cause. */
async function killedAtLimit(files: KernelFiles, { dir, unified, bytes }: MemoryLimit): Promise<boolean> {
  const read = async (file: string): Promise<string> =>
    (await files.read(join(dir, file)).catch(unless('ENOENT', 'ENODEV'))) ?? '';
  const events = await read(unified ? 'memory.events' : 'memory.oom_control');
  if (!/^oom_kill [1-9]/m.test(events)) return false;
  if (unified) return /^oom [1-9]/m.test(events);
  // Version 1 does not count a cgroup's own OOMs. Its peak is the nearest thing.
  const peak = (await read('memory.memsw.max_usage_in_bytes')) || (await read('memory.max_usage_in_bytes'));
  return Number(peak) >= bytes - largestChargeBytes;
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

async function prepareParent(files: KernelFiles, controller: Controller): Promise<OwnCgroup> {
  const parent = await findOwnCgroup(controller, files);
  await checkDelegation(files);
  if (parent.unified) await enableForChildren(files, parent.dir, controller);
  await removeLeftovers(files, parent.dir);
  return parent;
}

/** Root can divide any cgroup, but at its next reload systemd undoes that in a unit that it has not delegated. */
async function checkDelegation(files: KernelFiles): Promise<void> {
  const unit = await findOwnUnit(files);
  if (!unit) return;
  const refusal = (problem: string, cause?: unknown): VmforkError =>
    new VmforkError('UNSUPPORTED', `${problem} A reload of systemd would lift the limits. ${remedy}`, {
      cause,
    });
  const delegate = await unitProperty(unit, 'Delegate').catch((cause: Error) => {
    throw refusal(`systemd did not say whether ${unit.name} is delegated (${cause.message}).`, cause);
  });
  if (delegate !== 'yes') throw refusal(`systemd has not delegated the cgroup of ${unit.name}.`);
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
    if (current === owner) continue;
    // Another host may be removing it too, or its VM may still be ending.
    await files.rmdir(join(dir, name)).catch(unless('ENOENT', 'EBUSY')).catch(reporting('removing a cgroup'));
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

function explain(failure: unknown): Error {
  const error = hasCode(failure, 'PERMISSION_DENIED') ? (failure as Error).cause : failure;
  if (!hasCode(error, 'EACCES', 'EPERM', 'EROFS', 'EBUSY')) return toVmforkError(failure);
  const { message, path } = error as NodeJS.ErrnoException;
  const code = hasCode(error, 'EBUSY') ? 'UNSUPPORTED' : 'PERMISSION_DENIED';
  return new VmforkError(code, `Limits need a cgroup that this process may divide (${message}). ${remedy}`, {
    cause: error,
    path,
  });
}
