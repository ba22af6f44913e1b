import { execFileSync } from 'node:child_process';
import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { checkHost } from 'vmfork';
import { simulator } from 'vmfork/testing';
import { parseOsRelease } from '#lib/base/distribution.js';
import { checkGuestKernel } from '#lib/host/checks/guest-kernel.js';
import { checkLiveFork, checkVmCreation } from '#lib/host/checks/kernel.js';
import { checkImageTools } from '#lib/host/checks/programs.js';
import { checkCgroups, checkOomKills } from '#lib/host/checks/resources.js';
import { withRemedy } from '#lib/images/default-kernel.js';
import { fakeSystemctl, mountPoint, UnifiedKernel } from '../firecracker/cgroups-kernel.js';
import { failure, saved, scratch } from '../images/harness.js';
import { builtIn, bzImage, vmlinux, writeFiles } from '../images/samples.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { faultySimulator } from '../vm/setup.js';

afterEach(() => vi.unstubAllEnvs());

async function check(options) {
  return Object.fromEntries((await checkHost(options)).map((result) => [result.name, result]));
}

test('every check is made, each failure says what is lost, and nothing is left behind', async () => {
  const dir = scratch();
  vi.stubEnv('TMPDIR', dir);
  const checks = await check({ dir: join(dir, 'not/yet'), firecracker: simulator });
  expect(Object.keys(checks).join(' ')).toBe(
    'addon firecracker kvm store userfaultfd write-protect live-fork shared-memory parent-exit vm-creation fuse reflinks limits cgroups oom-kills network sandboxes guest-kernel image-tools',
  );
  expect([checks.addon.ok, checks.firecracker.ok, checks.store.ok]).toEqual([true, true, true]);
  for (const { name, ok, lost } of Object.values(checks)) expect(lost === undefined, name).toBe(ok);
  expect(readdirSync(dir)).toEqual([]);
});

test('without Firecracker, what needs it is not tried, and offers no fix of its own', async () => {
  const checks = await check({ dir: scratch(), firecracker: join(scratch(), 'missing') });
  expect(checks.firecracker).toMatchObject({ ok: false, required: true, fix: 'npx vmfork setup' });
  for (const name of ['userfaultfd', 'live-fork', 'sandboxes']) {
    expect(checks[name]).toMatchObject({ ok: false, detail: expect.stringContaining('Not tried') });
    expect(checks[name].fix).toBeUndefined();
  }
});

test('a release that is too old is named', async () => {
  const firecracker = join(scratch(), 'firecracker');
  writeFileSync(firecracker, '#!/bin/sh\necho Firecracker v1.4.0\n', { mode: 0o755 });
  const checks = await check({ dir: scratch(), firecracker });
  expect(checks.firecracker).toMatchObject({ ok: false, detail: expect.stringContaining('1.4.0') });
});

test('a release that runs VMs but no sandboxes is named', async () => {
  const checks = await check({ dir: scratch(), firecracker: faultySimulator('', '1.15.1').binary });
  expect(checks.firecracker.ok).toBe(true);
  expect(checks.sandboxes).toMatchObject({
    ok: false,
    required: false,
    detail: expect.stringContaining('1.16'),
  });
});

test('a store that is a file fails its check', async () => {
  const dir = join(scratch(), 'file');
  writeFileSync(dir, '');
  expect((await check({ dir, firecracker: simulator })).store).toMatchObject({ ok: false, required: true });
});

test('wrong options and an abort reject', async () => {
  await expect(checkHost({ directory: '/' })).rejects.toThrow(TypeError);
  await expect(checkHost({ signal: AbortSignal.abort() })).rejects.toMatchObject({ code: 'ABORTED' });
});

describe('the guest kernel', () => {
  beforeEach(() => {
    vi.stubEnv('XDG_CACHE_HOME', scratch());
  });
  const install = (bytes) =>
    writeFiles(process.env.XDG_CACHE_HOME, { 'vmfork/kernel/x86_64/6.18.2/vmlinux': bytes });

  test("is the installed one, or else the host's", async () => {
    const host = saved(bzImage(vmlinux(builtIn.boot), 'gzip'));
    expect(await checkGuestKernel(undefined, [host])).toContain(
      `${host} has the drivers that sandboxes need. It has no DAX`,
    );
    install(vmlinux([...builtIn.boot, ...builtIn.dax]));
    expect(await checkGuestKernel(undefined, [host])).toMatch(
      /6\.18\.2\/vmlinux has the drivers that sandboxes need\.$/,
    );
  });

  test("is mended by setup where the host's is missing, lacks virtio-mmio or is private", async () => {
    await expect(checkGuestKernel(undefined, [join(scratch(), 'vmlinuz')])).rejects.toMatchObject(
      failure('FILE_NOT_FOUND', 'has no kernel at .*npx vmfork setup'),
    );
    await expect(checkGuestKernel(undefined, [saved(vmlinux(builtIn.boot.slice(1)))])).rejects.toMatchObject(
      failure('UNSUPPORTED', 'needs: virtio_mmio. Run "npx vmfork setup"'),
    );
    const denied = Object.assign(new Error('EACCES'), { code: 'EACCES' });
    expect(withRemedy({ path: '/boot/vmlinuz', isInstalled: false }, denied)).toMatchObject(
      failure('PERMISSION_DENIED', 'cannot be read by this user. Run "npx vmfork setup"'),
    );
  });

  test('that is installed and damaged has a fix that removes it', async () => {
    const cache = install('damaged');
    const { ok, required, fix } = (await check({ dir: scratch(), firecracker: join(cache, 'none') }))[
      'guest-kernel'
    ];
    const [removal, setup] = fix.split(' && ');
    expect([ok, required, setup]).toEqual([false, false, 'npx vmfork setup']);
    execFileSync('sh', ['-c', removal]);
    expect(readdirSync(join(cache, 'vmfork/kernel/x86_64'))).toEqual([]);
  });
});

describe('advice for another machine', () => {
  const osReleases = {
    debian: 'ID=debian\nVERSION_ID="12"',
    ubuntu: 'VERSION_ID="22.04"\nID=ubuntu\nID_LIKE=debian\nUBUNTU_CODENAME=jammy',
    mint: 'ID=linuxmint\nID_LIKE="ubuntu debian"\nVERSION_ID="21.3"\nUBUNTU_CODENAME=jammy',
    rhel: 'ID="rhel"\nID_LIKE="fedora"\nVERSION_ID="9.4"',
    rocky: 'ID="rocky"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.4"',
    fedora: 'ID=fedora\nVERSION_ID=41',
    arch: 'ID=arch',
  };
  const machine = (name, more = {}) => ({
    distribution: parseOsRelease(osReleases[name]),
    uid: 1000,
    ...more,
  });
  const filesOf = (texts) => ({
    read: async (path) => texts[path] ?? Promise.reject(Object.assign(new Error(path), { code: 'ENOENT' })),
  });
  /** The commands that a check advises, or nothing if it passes. */
  const advice = async (run) => {
    try {
      await run();
    } catch (error) {
      if (!error.commands) throw error;
      return error.commands.join(' && ');
    }
  };

  test.each([
    ['ubuntu', 'sudo apt install xz-utils lz4 skopeo'],
    ['fedora', 'sudo dnf install xz lz4 skopeo'],
    ['arch', ''],
  ])('on %s, only the missing image tools are installed, lz4 among them', async (name, expected) => {
    const bin = await makeDirectory();
    for (const tool of ['mke2fs', 'tar', 'gzip', 'bzip2', 'zstd', 'dpkg-deb']) {
      writeFileSync(join(bin, tool), '', { mode: 0o755 });
    }
    vi.stubEnv('PATH', bin);
    expect(await advice(() => checkImageTools(machine(name)))).toBe(expected);
  });

  test.each(['rhel', 'rocky'])('on %s, dpkg comes from EPEL', async (name) => {
    vi.stubEnv('PATH', await makeDirectory());
    expect(await advice(() => checkImageTools(machine(name)))).toMatch(
      /^sudo dnf install \S+epel-release-latest-9\S+ && sudo dnf install .*dpkg/,
    );
  });

  test.each([
    ['debian', '5.10.0-30-amd64', /^sudo apt install linux-image-amd64 /],
    ['ubuntu', '5.15.0-119-generic', /^sudo apt install linux-generic-hwe-22\.04 /],
    ['mint', '5.15.0-119-generic', /^sudo apt install linux-generic-hwe-22\.04 /],
    ['ubuntu', '5.15.0-1066-aws', /^sudo apt install linux-aws /],
    ['rhel', '5.14.0-427.el9.x86_64', /^sudo dnf install \S+elrepo-release-9.* kernel-ml /],
    ['arch', '5.15.0', /^$/],
  ])('on %s with Linux %s, a newer kernel is one that it has', async (name, kernel, expected) => {
    const trial = { whyNotLive: 'Live forks need Linux 6.1.' };
    expect(await advice(() => checkLiveFork(machine(name, { kernel }), trial))).toMatch(expected);
  });

  const mountinfo = '/proc/self/mountinfo';
  const unified = '30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate';
  const multihit = '/sys/devices/system/cpu/vulnerabilities/itlb_multihit';
  test.each([
    [
      'debian',
      '6.1.0-25-amd64',
      { [mountinfo]: unified },
      'sudo mount -o remount,favordynmods /sys/fs/cgroup',
    ],
    ['debian', '6.1.0-25-amd64', { [mountinfo]: `${unified},favordynmods` }, undefined],
    ['debian', '6.1.0-25-amd64', { '/sys/module/kvm/parameters/nx_huge_pages': 'never\n' }, undefined],
    ['debian', '6.1.0-25-amd64', { '/proc/cmdline': 'ro cgroup_favordynmods=true' }, undefined],
    ['debian', '6.1.0-25-amd64', {}, expect.stringMatching(/cgroup_favordynmods=true.*update-grub/)],
    [
      'rhel',
      '6.1.100-1.el9',
      { [multihit]: 'Not affected\n' },
      expect.stringMatching(/grubby.*nx_huge_pages=never/),
    ],
    ['ubuntu', '5.15.0-119-generic', { [mountinfo]: unified }, undefined],
  ])('a slow KVM_CREATE_VM on %s with Linux %s and %j', async (name, kernel, texts, expected) => {
    expect(await advice(() => checkVmCreation(machine(name, { kernel, files: filesOf(texts) })))).toEqual(
      expected,
    );
  });

  const underSystemd = (path, given) =>
    Object.assign(new UnifiedKernel(`${mountPoint}/${path}`, given), { hasSystemd: true });

  test.each([
    [['cpu', 'memory', 'pids'], /^systemd-run --user --scope -p Delegate=yes \$SHELL$/],
    [['memory', 'pids'], /Delegate=cpu memory pids.*user@\.service\.d.*daemon-reload.*systemd-run --user/],
  ])('a user whose manager has %j is told how to get all three controllers', async (given, expected) => {
    const files = underSystemd('user.slice/user-1000.slice/session-2.scope', given);
    files.subtrees.set(`${mountPoint}/user.slice/user-1000.slice/user@1000.service`, []);
    fakeSystemctl({ 'show --property=Delegate --value -- session-2.scope': 'no' });
    expect(await advice(() => checkCgroups(machine('ubuntu', { files })))).toMatch(expected);
  });

  test.each([
    [
      'app.service',
      'stop',
      expect.stringMatching(/OOMPolicy=continue.*app\.service\.d.*restart 'app\.service'/),
    ],
    ['run-1.scope', 'kill', 'systemd-run --scope -p Delegate=yes $SHELL'],
    ['app.service', 'continue', undefined],
  ])('%s with OOMPolicy=%s', async (unit, policy, expected) => {
    const files = underSystemd(`system.slice/${unit}`);
    fakeSystemctl({ [`show --property=OOMPolicy --value -- ${unit}`]: policy });
    expect(await advice(() => checkOomKills(machine('debian', { files, uid: 0 })))).toEqual(expected);
  });

  test('memory.oom.group counts in any cgroup above', async () => {
    const files = new UnifiedKernel(`${mountPoint}/pod/container`);
    const run = () => checkOomKills(machine('debian', { files }));
    expect(await advice(run)).toBeUndefined();
    files.values.set(`${mountPoint}/pod/memory.oom.group`, '1\n');
    expect(await advice(run)).toBe(`echo 0 | sudo tee '${mountPoint}/pod/memory.oom.group'`);
  });
});
