// Two servers with their defaults, which as root are the jailer and limits, as one service for E2B's SDK.
import { once } from 'node:events';
import { setPriority } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';
import { startPostgres, whyNoPostgres } from '#lib/bench/fleet/postgres.js';
import { startBucket, whyNoBucket } from '../support/bucket.js';
import { guestTimeoutMs, runDir } from './fixtures.js';
import { isRoot } from './sandboxes.js';
import { serve, writeRoot } from './server.js';

const whyNot = whyNoPostgres ?? whyNoBucket;
const title = `a template builds in a fleet, and its sandbox outlives its host${whyNot ? ` (skipped: ${whyNot})` : ''}`;

test.skipIf(whyNot)(title, { tags: ['long'], timeout: 3_600_000 }, async () => {
  await using postgres = await startPostgres();
  await using bucket = await startBucket({ timeoutMs: guestTimeoutMs });
  // In the emulated host, guests would otherwise keep the database from answering in time.
  setPriority(10);
  onTestFinished(() => void (isRoot && setPriority(0)));
  const dir = join(runDir(), 'fleet');
  await writeRoot(join(dir, 'root'));
  const env = { ...process.env, ...bucket.env, VMFORK_DATABASE: postgres.url };
  const hosts = [];
  for (const name of ['a', 'b']) {
    const flags = ['--name', name, '--peer-port', '0', '--lease', '3m', '--image', `busybox=${dir}/root`];
    hosts.push({ name, ...(await serve(join(dir, name), flags, env)) });
  }
  onTestFinished(() => {
    for (const { server } of hosts) server.kill('SIGKILL');
    vi.unstubAllEnvs();
  });
  const useHost = ({ variables }) => {
    for (const [name, value] of Object.entries({ ...variables, E2B_DOMAIN: 'localhost' }))
      vi.stubEnv(name, value as string);
  };
  const ask = async (path: string) => {
    const headers = { 'x-api-key': `${process.env.E2B_API_KEY}` };
    return (await fetch(`${process.env.E2B_API_URL}${path}`, { headers })).json();
  };

  useHost(hosts[0]);
  const e2b = await import('e2b');
  const patient = { requestTimeoutMs: 5 * guestTimeoutMs };
  const lasting = { ...patient, timeoutMs: 3_600_000 };
  const template = e2b.Template().fromImage('busybox');
  const build = await e2b.Template.buildInBackground(template, 'task', {
    cpuCount: 1,
    memoryMB: 192,
    ...patient,
  });
  const retrying = { timeout: 5 * guestTimeoutMs, interval: 5000 };
  const state = () => vi.waitFor(() => e2b.Template.getBuildStatus(build, patient), retrying);
  while (['building', 'waiting'].includes((await state()).status)) await sleep(10_000);
  const { status, logEntries } = await state();
  expect(status, logEntries.join('\n')).toBe('ready');

  const box = await e2b.Sandbox.create('task', lasting);
  await box.files.write('/home/user/note', 'before the move', patient);
  const { pid } = await box.commands.run('exec sleep 9999', { ...patient, background: true, timeoutMs: 0 });
  const before = (await ask(`/v1/vms/${box.sandboxId}`)).host;
  const [first, second] = (await ask('/v1/stats')).vms.length > 0 ? hosts : hosts.toReversed();
  first.server.kill('SIGTERM');
  expect(await once(first.server, 'exit')).toEqual([0, null]);

  useHost(second);
  expect(await ask(`/v1/vms/${box.sandboxId}`)).toMatchObject({
    state: 'running',
    host: expect.not.stringMatching(before),
  });
  const moved = await e2b.Sandbox.connect(box.sandboxId, lasting);
  const [child] = await moved.fork({ ...lasting, count: 1 });
  const { stdout } = await child.commands.run(`cat note /proc/${pid}/comm`, lasting);
  expect(stdout).toBe('before the movesleep\n');
});
