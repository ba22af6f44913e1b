// Resource limits, cgroups and the OOM killer.
import { existsSync } from 'node:fs';
import { access, constants } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { unless } from '../../base/errors.js';
import { Cgroups } from '../../firecracker/cgroups.js';
import { findOwnCgroup, type KernelFiles } from '../../firecracker/own-cgroup.js';
import { findOwnUnit, type Unit, unitProperty } from '../../firecracker/systemd.js';
import { type Machine, Problem, readSetting } from './machine.js';

export const fanOut = 1000;
/** Enough for the widest fork and the pool beside it. */
const neededLimits = [
  { row: 'Max open files', resource: 'nofile', what: 'open files', least: 16 * fanOut },
  { row: 'Max processes', resource: 'nproc', what: 'processes', least: 4 * fanOut },
] as const;

export async function checkRlimits({ files }: Machine): Promise<string> {
  const table = await files.read('/proc/self/limits');
  const limits = neededLimits.map((limit) => ({
    ...limit,
    value: new RegExp(`^${limit.row} +(\\S+)`, 'm').exec(table)?.[1],
  }));
  const detail = `Up to ${limits.map(({ value, what }) => `${value} ${what}`).join(' and ')}.`;
  const raises = limits
    .filter(({ value, least }) => Number(value) < least)
    .map(({ resource, least }) => `sudo prlimit --pid $$ --${resource}=${least}`);
  if (raises.length > 0) throw new Problem(detail, raises);
  return detail;
}

/** Making a real cgroup can move this process and its neighbours, so each change is only tested for access. */
export async function checkCgroups(machine: Machine): Promise<string> {
  const { files } = machine;
  const mayChange = async (path: string): Promise<void> => {
    if (existsSync(path)) await access(path, constants.W_OK);
  };
  const rehearsal: KernelFiles = {
    read: async (path) => (basename(path) === 'cgroup.procs' ? '' : files.read(path)),
    write: mayChange,
    list: (dir) => files.list(dir),
    readlink: (path) => files.readlink(path),
    mkdir: (dir) => mayChange(dirname(dir)),
    rmdir: async () => {},
  };
  await using cgroups = new Cgroups(rehearsal);
  await cgroups.create({ cpus: 1, memoryMiB: 128, processes: 64 }).catch(async (error: Error) => {
    throw new Problem(error.message, await delegate(machine));
  });
  return 'This process may make cgroups with the cpu, memory and pids controllers.';
}

async function delegate(machine: Machine): Promise<string[]> {
  const { files, uid } = machine;
  const own = await findOwnCgroup('cpu', files).catch(unless('UNSUPPORTED'));
  if (!own) return [];
  if (!(await findOwnUnit(files))) return uid === 0 ? [] : ['sudo -s'];
  if (uid === 0) return [inDelegatedScope(false)];
  if (!own.unified) return [`sudo ${inDelegatedScope(false)}`];
  // Before systemd 252, as on Ubuntu 22.04, a user's manager is not given the cpu controller.
  const manager = join(own.mountPoint, `user.slice/user-${uid}.slice/user@${uid}.service`);
  const given = (await readSetting(machine, join(manager, 'cgroup.controllers'))).split(' ');
  if (given.includes('cpu')) return [inDelegatedScope(true)];
  return [
    ...addSetting({ name: 'user@.service' }, 'Delegate=cpu memory pids'),
    'systemctl --user daemon-reexec',
    inDelegatedScope(true),
  ];
}

/** vmfork offers the kernel a VM as its victim, which is of no use where one victim takes the rest along. */
export async function checkOomKills(machine: Machine): Promise<string> {
  const { files } = machine;
  const fine = 'A VM that the OOM killer picks ends alone.';
  const own = await findOwnCgroup('memory', files).catch(unless('UNSUPPORTED'));
  // Only cgroup v2 kills groups, or tells systemd of a kill.
  if (!own?.unified) return fine;

  const unit = await findOwnUnit(files);
  const policy = unit && (await unitProperty(unit, 'OOMPolicy'));
  if (unit && (policy === 'stop' || policy === 'kill')) {
    const message = `${unit.name} has OOMPolicy=${policy}, so systemd ends all of it after one OOM kill.`;
    if (!unit.name.endsWith('.service')) throw new Problem(message, [inDelegatedScope(machine.uid !== 0)]);
    throw new Problem(message, [
      ...addSetting(unit, 'OOMPolicy=continue'),
      systemctl(unit, `restart '${unit.name}'`),
    ]);
  }
  const groups: string[] = [];
  for (let dir = own.dir; dir.startsWith(own.mountPoint) && dir !== '/'; dir = dirname(dir)) {
    const path = join(dir, 'memory.oom.group');
    if ((await readSetting(machine, path)) === '1') groups.push(path);
  }
  if (groups.length === 0) return fine;
  const message = `${groups[0]} is 1, so the kernel kills every process in that cgroup together.`;
  throw new Problem(
    message,
    groups.map((path) => `echo 0 | sudo tee '${path}'`),
  );
}

/** A delegated unit also has OOMPolicy=continue. */
function inDelegatedScope(asUser: boolean): string {
  return `systemd-run ${asUser ? '--user ' : ''}--scope -p Delegate=yes $SHELL`;
}

function addSetting(unit: Unit, setting: string): string[] {
  const [sudo, units] =
    unit.uid === undefined ? ['sudo ', '/etc/systemd/system'] : ['', '~/.config/systemd/user'];
  const dir = `${units}/'${unit.name}.d'`;
  return [
    `${sudo}mkdir -p ${dir}`,
    `printf '[Service]\\n${setting}\\n' | ${sudo}tee ${dir}/vmfork.conf`,
    systemctl(unit, 'daemon-reload'),
  ];
}

function systemctl({ uid }: Unit, words: string): string {
  return uid === undefined ? `sudo systemctl ${words}` : `systemctl --user ${words}`;
}
