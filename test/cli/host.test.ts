import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { pack } from 'tar-stream';
import { describe, expect, onTestFinished, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { lacksKernelMirror } from '#lib/cli/commands/host.js';
import { benches, titleOf } from '../contract/by-hand.js';
import { kernelOf, serveBucket } from '../firecracker/kernel-bucket.js';
import { eventually, main, noTerminal, pathWithoutFirecracker, shell } from './setup.js';

const [, real] = benches;
const small = ['demo', '-n', '2', '--dirty', '2M'];
const bare = { PATH: pathWithoutFirecracker };
const nobody = process.getuid() === 0 ? 65534 : undefined;
const isHidden = spawnSync(process.execPath, [main, '--version'], { uid: nobody, gid: nobody }).status !== 0;
const noKvm =
  spawnSync('test', ['-w', '/dev/kvm']).status === 0 ? '' : ' (skipped: /dev/kvm cannot be written)';

/** A release on loopback, whose Firecracker is the simulator, and a bucket of kernels. */
async function mirror({
  checksum,
  kernels = { '20260101-a-0/x86_64/vmlinux-6.18.9': kernelOf('6.18.9') },
} = {}) {
  const tar = pack();
  for (const name of ['firecracker', 'jailer']) {
    tar.entry(
      { name: `release-v1.16.1-x86_64/${name}-v1.16.1-x86_64` },
      `#!/bin/sh\nexec '${simulator}' "$@"\n`,
    );
  }
  tar.finalize();
  const archive = gzipSync(await buffer(tar));
  const sum = checksum ?? createHash('sha256').update(archive).digest('hex');
  const requests = [];
  const server = createServer(({ url }, response) => {
    requests.push(url);
    response.end(url.endsWith('.tgz') ? archive : `${sum}  firecracker.tgz\n`);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  const bucket = await serveBucket(kernels);
  const env = {
    ...bare,
    VMFORK_FIRECRACKER_MIRROR: `http://127.0.0.1:${server.address().port}`,
    VMFORK_KERNEL_MIRROR: bucket.url,
  };
  return { ...shell({ env }), requests, kernelRequests: bucket.requests };
}

describe('demo', () => {
  test.skipIf(real.skip)(`verifies a fork on ${titleOf(real)}`, async () => {
    expect(await shell().json(...small)).toMatchObject({ ok: true, simulated: false, failures: [] });
  });

  test('without Firecracker says what is missing, simulates, downloads nothing and leaves nothing', async () => {
    const { home, run, requests } = await mirror();
    const { code, stdout, stderr } = await run(small, { input: 'y\n', env: { TMPDIR: home } });
    expect(stderr).toMatch(/FAIL firecracker.*Fix: +npx vmfork setup.*All figures are simulated/s);
    expect(stdout).toMatch(/child-1.*Verified the parent and 2 children \(simulated\)/s);
    expect([code, requests, readdirSync(home)]).toEqual([0, [], []]);
  });

  test('does not replace a binary that was named', async () => {
    await shell().fails(5, /is not an executable file/, ...small, '--firecracker', './missing');
  });

  const skip = noTerminal || noKvm;
  test.skipIf(skip).each([
    ['y', 2],
    ['', 0],
  ])(`on a terminal offers the download, and heeds %j${skip}`, async (answer, count) => {
    const { onTerminal, requests } = await mirror();
    const { child, printed, done } = onTerminal(small);
    await eventually(printed).toContain('[y/N]');
    expect(requests).toEqual([]);
    child.stdin.write(`${answer}\n`);
    expect(await done).toMatchObject({ code: 0, stdout: expect.stringContaining('Verified') });
    expect(requests).toHaveLength(count);
  });

  test('is what npm start runs', () => {
    expect(JSON.parse(readFileSync(join(main, '../../../package.json'))).scripts.start).toMatch(
      /main\.js demo$/,
    );
  });
});

describe.skipIf(isHidden)(
  `an ordinary user${isHidden ? ' (skipped: none can read this checkout)' : ''}`,
  () => {
    test('runs the demo, on whatever is open to them', async () => {
      expect(await shell({ uid: nobody }).json(...small)).toMatchObject({ ok: true, failures: [] });
    });

    test('forks on the simulator', async () => {
      const { ok, states } = shell({ uid: nobody });
      await ok('--simulator', 'start', '--name', 'box');
      await ok('fork', 'box');
      expect(await states()).toEqual(['box running', 'box-1 running']);
    });

    test('is told how to mend a store that they cannot write', async () => {
      const { run, fails } = shell({ uid: nobody });
      const { code, stdout } = await run(['doctor', '--dir', '/vmfork-store']);
      expect([code, stdout]).toEqual([
        5,
        expect.stringMatching(/FAIL store.*\n +Lost: .*\n +Fix: +export VMFORK_DIR/),
      ]);
      await fails(5, /vmfork-store/, '--simulator', 'start', '--dir', '/vmfork-store');
    });
  },
);

describe('doctor', () => {
  test.skipIf(real.skip)(
    `passes with ${titleOf(real)}, and with --strict only if every check does`,
    async () => {
      const { run, json } = shell();
      const checks = await json('doctor');
      expect(checks.filter(({ ok, required }) => required && !ok)).toEqual([]);
      expect((await run(['doctor', '--strict'])).code).toBe(checks.every(({ ok }) => ok) ? 0 : 5);
    },
  );
});

describe('setup', () => {
  test('mends what doctor found, and downloads once', async () => {
    const { home, run, ok, json, requests, kernelRequests } = await mirror();
    const before = await run(['doctor']);
    expect([before.code, requests]).toEqual([5, []]);
    expect(before.stdout).toMatch(/FAIL firecracker.*\n +Lost: No VM can run.\n +Fix: +npx vmfork setup/);
    const path = (await ok('setup')).trim();
    expect(path.startsWith(join(home, '.cache/vmfork/'))).toBe(true);
    expect(await json('setup', 'v1.16.1')).toMatchObject({
      firecracker: path,
      downloaded: false,
      kernel: { version: '6.18.9', downloaded: false },
    });
    expect([requests.length, kernelRequests.length]).toEqual([2, 3]);
    expect((await run(['doctor'])).stdout).toMatch(
      /^ok +firecracker .*\.cache.*^ok +guest-kernel +Linux 6\.18\.9/ms,
    );
  });

  test('says how to do without a kernel that it cannot get, and keeps Firecracker', async () => {
    const { run, ok, kernelRequests } = await mirror({ kernels: {} });
    const { code, stdout, stderr } = await run(['setup']);
    expect([code, stderr]).toEqual([3, expect.stringMatching(/lists no guest kernel.*setup --no-kernel/s)]);
    expect(stdout).toMatch(/^\S+\/firecracker\n$/);
    expect(await ok('setup', '--no-kernel')).toBe(stdout);
    expect(kernelRequests).toHaveLength(1);
  });

  test("passes on the kernel's version and digest", async () => {
    const { run } = await mirror({ kernels: { '20260101-a-0/x86_64/vmlinux-6.1.2': kernelOf('6.1.2') } });
    const { code, stderr } = await run([
      'setup',
      '--kernel-version',
      '6.1',
      '--kernel-sha256',
      '0'.repeat(64),
    ]);
    expect([code, stderr]).toEqual([7, expect.stringContaining('6.1.2 does not match the given SHA-256')]);
  });

  test('leaves the kernel out where only Firecracker has a mirror, unless one is asked for', () => {
    const [env, options] = [{ VMFORK_FIRECRACKER_MIRROR: 'a' }, { kernel: true }];
    expect(lacksKernelMirror(env, options)).toBe(true);
    expect(lacksKernelMirror({}, options)).toBe(false);
    expect(lacksKernelMirror({ ...env, VMFORK_KERNEL_MIRROR: 'b' }, options)).toBe(false);
    expect(lacksKernelMirror(env, { ...options, kernelVersion: '6.18' })).toBe(false);
  });

  test('installs nothing whose checksum is wrong', async () => {
    const { fails } = await mirror({ checksum: '0'.repeat(64) });
    await fails(7, /does not match its published SHA-256/, 'setup');
    await fails(5, /not on PATH/, 'start');
  });
});
