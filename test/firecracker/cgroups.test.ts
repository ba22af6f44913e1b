import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { accessSync, constants, existsSync, readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { text } from 'node:stream/consumers';
import { describe, expect, onTestFinished, test } from 'vitest';
import { type Cgroup, Cgroups, checkLimits } from '#lib/firecracker/cgroups.js';
import { findOwnCgroup, realFiles } from '#lib/firecracker/own-cgroup.js';
import { fakeSystemctl, mountPoint, UnifiedKernel } from './cgroups-kernel.js';

const dirOf = (group: Cgroup) => dirname(group.procsFiles[0] as string);

const isUnified = existsSync('/sys/fs/cgroup/cgroup.controllers');

function whyNoRealCgroups(): string | undefined {
  try {
    if (isUnified || existsSync('/run/systemd/system')) {
      // On v2 the tests move the processes of their own cgroup, and systemd must have delegated it, so they wait to be asked.
      return process.env.VMFORK_TEST_CGROUPS ? undefined : 'set VMFORK_TEST_CGROUPS=1 in a delegated cgroup';
    }
    for (const name of ['cpu', 'memory', 'pids']) accessSync(`/sys/fs/cgroup/${name}`, constants.W_OK);
    return undefined;
  } catch {
    return 'this user may not make cgroups';
  }
}

test.each([
  [null, TypeError],
  [{ memory: 1 }, TypeError],
  [{ cpus: '1' }, TypeError],
  [{ cpus: 0 }, RangeError],
  [{ cpus: Number.NaN }, RangeError],
  [{ memoryMiB: 1.5 }, RangeError],
  [{ processes: 0 }, RangeError],
])('the limits %j are refused', (limits, type) => {
  expect(() => checkLimits(limits)).toThrow(type);
});

const skip = whyNoRealCgroups();
describe.skipIf(skip)(`this machine's cgroups${skip ? ` (skipped: ${skip})` : ''}`, () => {
  const open = () => {
    const cgroups = new Cgroups();
    onTestFinished(() => cgroups.close());
    return cgroups;
  };
  const runIn = async (group: Cgroup, script: string) => {
    const joining = 'for file; do echo $$ > "$file"; done';
    const child = spawn('sh', ['-c', `${joining}; ${script}`, 'sh', ...group.procsFiles]);
    const [output, errors] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, 'close'),
    ]);
    return { output, errors, signal: child.signalCode };
  };

  test('a process over its memory limit is killed, and the cgroup says so', async () => {
    const group = await open().create({ memoryMiB: 32 });
    const touch = (size: string) => runIn(group, `exec dd if=/dev/zero of=/dev/null count=1 bs=${size}`);
    expect((await touch('4M')).signal).toBe(null);
    expect(await group.wasOutOfMemory()).toBe(false);
    expect((await touch('128M')).signal).toBe('SIGKILL');
    await group.close();
    await group.close();
    expect(await group.wasOutOfMemory()).toBe(true);
    expect(existsSync(dirOf(group))).toBe(false);
  });

  test.skipIf(isUnified)(
    `a process that is killed at a limit above its own is not said to have hit its own${isUnified ? ' (skipped: the simulated kernel covers v2)' : ''}`,
    async () => {
      const outer = await open().create({ memoryMiB: 32 });
      const inOuter = async (path: string) =>
        path === '/proc/self/cgroup'
          ? (await realFiles.read(path)).replace(/:memory:.*/, (line) => `${line}/${basename(dirOf(outer))}`)
          : realFiles.read(path);
      await using inner = await new Cgroups({ ...realFiles, read: inOuter }).create({ memoryMiB: 256 });
      expect((await runIn(inner, 'exec dd if=/dev/zero of=/dev/null count=1 bs=128M')).signal).toBe(
        'SIGKILL',
      );
      expect(readFileSync(join(dirOf(inner), 'memory.oom_control'), 'utf8')).toMatch(/^oom_kill 1/m);
      expect(await inner.wasOutOfMemory()).toBe(false);
    },
  );

  test('the process limit stops a fork', async () => {
    const cgroups = open();
    const script = '/bin/true && echo forked';
    expect((await runIn(await cgroups.create({ processes: 2 }), script)).output).toBe('forked\n');
    expect((await runIn(await cgroups.create({ processes: 1 }), script)).errors).toMatch(/fork/);
  });

  test('a busy process is throttled', async () => {
    const group = await open().create({ cpus: 0.05 });
    await runIn(group, 'i=0; while [ $i -lt 40000 ]; do i=$((i+1)); done');
    expect(readFileSync(join(dirOf(group), 'cpu.stat'), 'utf8')).toMatch(/^nr_throttled [1-9]/m);
  });

  test("a dead owner's cgroups are cleared by the next use, and a living one's are not", async () => {
    const script = `import { Cgroups } from '#lib/firecracker/cgroups.js';
      console.log((await new Cgroups().create({ memoryMiB: 32 })).procsFiles[0]); process.stdin.resume();`;
    const owner = spawn(process.execPath, ['--input-type=module', '-e', script], {
      cwd: import.meta.dirname,
    });
    onTestFinished(() => void owner.kill('SIGKILL'));
    const procsFile = String((await once(owner.stdout, 'data'))[0]).trim();
    await open().create({ memoryMiB: 32 });
    expect(existsSync(procsFile)).toBe(true);
    owner.kill('SIGKILL');
    await once(owner, 'exit');
    await open().create({ memoryMiB: 32 });
    expect(existsSync(procsFile)).toBe(false);
  });
});

describe('a simulated cgroup v2', () => {
  const own = `${mountPoint}/user.slice/app.scope`;

  test('a delegated cgroup is divided, and its processes move to a leaf once', async () => {
    const kernel = new UnifiedKernel(own);
    kernel.delegated = own;
    kernel.processes.set(99, own);
    const cgroups = new Cgroups(kernel);
    const limits = { cpus: 1.5, memoryMiB: 64, processes: 9 };
    const [group] = await Promise.all([cgroups.create(limits), cgroups.create({ cpus: 1 })]);
    const dir = dirOf(group);
    expect(group.procsFiles).toHaveLength(1);
    expect(dirname(dir)).toBe(own);
    expect([...kernel.processes.values()]).toEqual([`${own}/vmfork-host`, `${own}/vmfork-host`]);
    const values = ['cpu.max', 'memory.max', 'pids.max'].map((file) => kernel.values.get(join(dir, file)));
    expect(values).toEqual(['150000 100000', '67108864', '9']);

    kernel.values.set(`${dir}/memory.events`, 'oom 2\noom_kill 0\n');
    expect(await group.wasOutOfMemory()).toBe(false);
    kernel.values.set(`${dir}/memory.events`, 'oom 0\noom_kill 1\n');
    expect(await group.wasOutOfMemory()).toBe(false);
    kernel.values.set(`${dir}/memory.events`, 'oom 2\noom_kill 1\n');
    expect(await group.wasOutOfMemory()).toBe(true);

    await cgroups.close();
    expect((await kernel.list(own)).filter((name) => name.startsWith('vmfork'))).toEqual(['vmfork-host']);
    await expect(cgroups.create(limits)).rejects.toMatchObject({ code: 'CLOSED' });
    expect(dirname(dirOf(await new Cgroups(kernel).create(limits)))).toBe(own);
    expect(await findOwnCgroup('memory', kernel)).toEqual({ dir: own, mountPoint, unified: true });
  });

  test('in the root cgroup nothing moves', async () => {
    const kernel = new UnifiedKernel(mountPoint);
    expect(dirname(dirOf(await new Cgroups(kernel).create({ memoryMiB: 1 })))).toBe(mountPoint);
    expect(kernel.processes.get(100)).toBe(mountPoint);
  });

  test('leftovers go if their owner is dead or its pid reused, but not from another pid namespace', async () => {
    const kernel = new UnifiedKernel(own);
    kernel.processes.set(5, mountPoint);
    const names = ['vmfork-7-4-555-aa', 'vmfork-7-5-1-aa', 'vmfork-7-5-555-aa', 'vmfork-8-4-555-aa', 'other'];
    for (const name of names) await kernel.mkdir(join(own, name));
    await new Cgroups(kernel).create({ processes: 1 });
    expect(names.filter((name) => kernel.subtrees.has(join(own, name)))).toEqual(names.slice(2));
  });

  test('a cgroup that is not delegated, or lacks a controller, gives the remedy', async () => {
    const message = expect.stringContaining('Delegate=yes');
    const foreign = new UnifiedKernel(own);
    foreign.delegated = '/elsewhere';
    await expect(new Cgroups(foreign).create({ cpus: 1 })).rejects.toMatchObject({
      code: 'PERMISSION_DENIED',
      message,
    });
    expect((await new Cgroups(foreign).create({})).procsFiles).toEqual([]);

    const partial = new UnifiedKernel(own, ['memory']);
    const refusal = { code: 'UNSUPPORTED', controller: 'pids', message };
    await expect(new Cgroups(partial).create({ memoryMiB: 1, processes: 1 })).rejects.toMatchObject(refusal);
    expect((await partial.list(own)).filter((name) => /^vmfork-\d/.test(name))).toEqual([]);
  });

  test('closing a cgroup that is in use fails, and works later', async () => {
    const kernel = new UnifiedKernel(own);
    const group = await new Cgroups(kernel).create({ processes: 1 });
    kernel.processes.set(200, dirOf(group));
    await expect(group.close()).rejects.toMatchObject({ code: 'INVALID_STATE' });
    kernel.processes.delete(200);
    await group.close();
    expect(kernel.subtrees.has(dirOf(group))).toBe(false);
  });
});

describe('under systemd', () => {
  const uid = process.geteuid?.() as number;
  const inUnit = (path: string) => Object.assign(new UnifiedKernel(mountPoint + path), { hasSystemd: true });
  const manager = (id: number) => `/user.slice/user-${id}.slice/user@${id}.service`;

  test.each([
    ['/user.slice/user-0.slice/session-3.scope', '', 'session-3.scope'],
    ['/system.slice/app.service/workers', '', 'app.service'],
    ['/system.slice/_cpu.service', '', 'cpu.service'],
    ['', '', '-.slice'],
    [`${manager(uid)}/app.slice/run-1.scope`, '--user ', 'run-1.scope'],
    [`${manager(uid + 1)}/app.slice/run-1.scope`, `--user --machine=${uid + 1}@.host `, 'run-1.scope'],
  ])('limits in %j are refused unless its unit is delegated', async (path, flags, unit) => {
    const kernel = inUnit(path);
    const question = `${flags}show --property=Delegate --value -- ${unit}`;
    fakeSystemctl({ [question]: 'no' });
    await expect(new Cgroups(kernel).create({ cpus: 1 })).rejects.toMatchObject({
      code: 'UNSUPPORTED',
      message: expect.stringMatching(`not delegated the cgroup of ${unit}.*Delegate=yes`),
    });
    expect(kernel.processes.get(100)).toBe(mountPoint + path);
    fakeSystemctl({ [question]: 'yes' });
    expect(dirname(dirOf(await new Cgroups(kernel).create({ cpus: 1 })))).toBe(mountPoint + path);
  });

  test('limits are refused if systemd gives no answer, but not in a cgroup that is none of its units', async () => {
    fakeSystemctl({});
    await expect(new Cgroups(inUnit('/a.service')).create({ cpus: 1 })).rejects.toThrow(
      /did not say.*no bus/,
    );
    expect((await new Cgroups(inUnit('/by-hand')).create({ cpus: 1 })).procsFiles).toHaveLength(1);
  });
});
