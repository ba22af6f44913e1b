import { unless } from '../base/errors.js';
import { runTool, type Tool } from '../base/run-tool.js';
import { type KernelFiles, realFiles } from './own-cgroup.js';

export interface Unit {
  name: string;
  /** The user whose own service manager has the unit. Without one it is the system's. */
  uid?: number;
}

const systemctl: Tool = { program: 'systemctl', debianPackage: 'systemd' };
const timeoutMs = 10_000;

/** The unit that this process runs in, if systemd runs this machine and manages that cgroup. */
export async function findOwnUnit(files: KernelFiles = realFiles): Promise<Unit | undefined> {
  if (!(await files.list('/run/systemd/system').catch(unless('ENOENT')))) return undefined;
  const memberships = await files.read('/proc/self/cgroup');
  const path = (/^\d+:name=systemd:(.*)$/m.exec(memberships) ?? /^0::(.*)$/m.exec(memberships))?.[1];
  if (path === undefined) return undefined;
  // Units are the leaves of a tree of slices, and a user's manager has such a tree of its own.
  let unit: Unit = { name: '-.slice' };
  for (const part of path.split('/').filter(Boolean)) {
    const manager = /^user@(\d+)\.service$/.exec(unit.name)?.[1];
    if (!manager && !unit.name.endsWith('.slice')) break;
    if (!/\.(slice|scope|service)$/.test(part)) return manager ? unit : undefined;
    // systemd puts "_" before a name that the kernel might take for one of its files.
    unit = { name: part.replace(/^_/, ''), uid: manager ? Number(manager) : unit.uid };
  }
  return unit;
}

/** It is empty if the unit has no such property. */
export async function unitProperty({ name, uid }: Unit, property: string): Promise<string> {
  const manager = uid === undefined ? [] : ['--user'];
  if (uid !== undefined && uid !== process.geteuid?.()) manager.push(`--machine=${uid}@.host`);
  const args = [...manager, 'show', `--property=${property}`, '--value', '--', name];
  return (await runTool(systemctl, args, { timeoutMs })).trim();
}
