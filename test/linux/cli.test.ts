// The command line from an image to forked Linux guests. test/cli has the details, without Linux.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { findTool } from '#lib/base/run-tool.js';
import { linesOf, shell } from '../cli/setup.js';
import { firecrackerPath, fixtures, guestTimeoutMs } from './fixtures.js';

test('build, start, cp, fork, exec, suspend and wake', async () => {
  const { home, run, ok, json } = shell({ env: { VMFORK_FIRECRACKER: firecrackerPath() } });
  // Unpacking Debian would take minutes in the emulated host.
  const bin = join(home, 'root/bin');
  fs.mkdirSync(bin, { recursive: true });
  fs.copyFileSync(
    await findTool({ program: 'busybox', debianPackage: 'busybox-static' }),
    join(bin, 'busybox'),
  );
  for (const name of ['sh', 'cat', 'chmod', 'hostname']) fs.symlinkSync('busybox', join(bin, name));
  fs.writeFileSync(
    join(home, 'job'),
    '#!/bin/sh\necho $(cat /built -) $WHO $(hostname) | cat >/out\ncat /out\n',
    {
      mode: 0o755,
    },
  );

  const limits = ['--boot-timeout', '--request-timeout'].flatMap((flag) => [flag, `${guestTimeoutMs}ms`]);
  const kernel = ['--kernel', fixtures().kernelPackage];
  await ok(
    'build',
    'root',
    '--name',
    'image',
    '-m',
    '192M',
    '--run',
    'echo built >/built',
    ...kernel,
    ...limits,
  );
  await ok('start', 'image', '--name', 'box');
  await ok('cp', 'job', 'box:/');
  const { strategy, vms } = await json('fork', 'box', '-n', '2', '-e', 'WHO=child');
  expect(strategy).toBe('live');

  const { code, stdout } = await run(['exec', 'box-*', '--', '/job'], { input: 'input' });
  expect([code, linesOf(stdout).sort()]).toEqual([
    0,
    vms.map(({ id, name }) => `${name} | built input child ${id}`),
  ]);
  expect((await run(['exec', 'box', '-c', 'test -e /out || exit 7'])).code).toBe(7);

  await ok('suspend', 'box-2');
  await ok('start', 'box-2');
  await ok('cp', 'box-2:/out', '.');
  expect(fs.readFileSync(join(home, 'out'), 'utf8')).toBe(`built input child ${vms[1].id}\n`);
}, 1_800_000);
