import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, test, vi } from 'vitest';
import { checkHost } from 'vmfork';
import { simulator } from 'vmfork/testing';
import { scratch } from '../images/harness.js';
import { makeDirectory } from '../sandbox/agent/setup.js';

afterEach(() => vi.unstubAllEnvs());

async function check(options) {
  return Object.fromEntries((await checkHost(options)).map((result) => [result.name, result]));
}

test('every check is made, each failure says what is lost, and nothing is left behind', async () => {
  const dir = scratch();
  vi.stubEnv('TMPDIR', dir);
  const checks = await check({ dir: join(dir, 'not/yet'), firecracker: simulator });
  expect(Object.keys(checks).join(' ')).toBe(
    'addon firecracker kvm store userfaultfd write-protect live-fork reflinks limits cgroups network image-tools',
  );
  expect([checks.addon.ok, checks.firecracker.ok, checks.store.ok]).toEqual([true, true, true]);
  for (const { name, ok, lost } of Object.values(checks)) expect(lost === undefined, name).toBe(ok);
  expect(readdirSync(dir)).toEqual([]);
});

test('without Firecracker, what needs it is not tried, and offers no fix of its own', async () => {
  const checks = await check({ dir: scratch(), firecracker: join(scratch(), 'missing') });
  expect(checks.firecracker).toMatchObject({ ok: false, required: true, fix: 'npx vmfork setup' });
  for (const name of ['userfaultfd', 'live-fork']) {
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

test('only the image tools that are missing are to be installed', async () => {
  const bin = await makeDirectory();
  for (const name of ['mke2fs', 'fakeroot', 'zstd']) writeFileSync(join(bin, name), '', { mode: 0o755 });
  vi.stubEnv('PATH', bin);
  const checks = await check({ dir: scratch(), firecracker: simulator });
  expect(checks['image-tools']).toMatchObject({
    ok: false,
    required: false,
    fix: 'sudo apt install xz-utils skopeo',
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
