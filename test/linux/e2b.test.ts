// A real `vmfork serve` with its defaults, which as root are the jailer and limits, and both of E2B's SDKs.
import { type ChildProcess, execFile } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { guestTimeoutMs, runDir } from './fixtures.js';
import { isRoot, program } from './sandboxes.js';
import { serve, writeRoot } from './server.js';

const patient = { timeoutMs: guestTimeoutMs, requestTimeoutMs: guestTimeoutMs };
/** The emulated host takes minutes to load two Node programs and boot three guests, if the machine is busy. */
const setupTimeoutMs = 1_800_000;
const python = process.env.VMFORK_TEST_PYTHON;
let server: ChildProcess;
let e2b: typeof import('e2b');

beforeAll(async () => {
  const dir = join(runDir(), 'e2b');
  await writeRoot(join(dir, 'root'));
  fs.writeFileSync(join(dir, 'index.html'), 'hello');
  const started = await serve(join(dir, 'store'), ['--image', `busybox=${dir}/root`]);
  server = started.server;
  for (const [name, value] of Object.entries({ ...started.variables, E2B_DOMAIN: 'localhost' })) {
    vi.stubEnv(name, value as string);
  }

  e2b = await import('e2b');
  const template = e2b
    .Template({ fileContextPath: dir })
    .fromImage('busybox')
    .setEnvs({ PATH: '/opt/bin:$PATH' })
    .setWorkdir('/srv')
    .copy('index.html', '.')
    .runCmd('echo "$(id -un) $PATH" >built')
    .setStartCmd('httpd -f -p 8000', e2b.waitForPort(8000));
  const { requestTimeoutMs } = patient;
  const build = await e2b.Template.buildInBackground(template, 'web', {
    cpuCount: 1,
    memoryMB: 192,
    requestTimeoutMs,
  });
  const state = () => e2b.Template.getBuildStatus(build, { requestTimeoutMs });
  while ((await state()).status === 'building') await sleep(3000);
  const { status, logEntries } = await state();
  expect(status, logEntries.join('\n')).toBe('ready');
}, setupTimeoutMs);

afterAll(async () => {
  vi.unstubAllEnvs();
  if (server?.kill('SIGTERM')) expect(await once(server, 'exit')).toEqual([0, null]);
});

test("JavaScript's SDK runs, forks, pauses and reaches the service of a template that it built", async () => {
  const box = await e2b.Sandbox.create('web', {
    ...patient,
    timeoutMs: 3_600_000,
    envs: { ROLE: 'parent' },
  });
  const { stdout } = await box.commands.run('echo "$USER $HOME $PWD $ROLE"; cat built', patient);
  expect(stdout).toMatch(/^user \/home\/user \/srv parent\nuser \/opt\/bin:.*\n$/);
  await box.files.write('/srv/note', 'before', patient);
  expect(await box.files.getInfo('/srv/note', patient)).toMatchObject({ owner: 'user' });

  const [child] = await box.fork({ ...patient, count: 1, timeoutMs: 3_600_000 });
  if (child instanceof Error) throw child;
  await box.files.write('/srv/note', 'after', patient);
  await box.kill();
  await child.pause(patient);
  const woken = await e2b.Sandbox.connect(child.sandboxId, { ...patient, timeoutMs: 3_600_000 });
  const headers = { 'e2b-sandbox-id': woken.sandboxId, 'e2b-sandbox-port': '8000' };
  const page = async (path: string) => (await fetch(process.env.E2B_SANDBOX_URL + path, { headers })).text();
  expect([await page('/'), await page('/note')]).toEqual(['hello', 'before']);

  const api = await fetch(`${process.env.E2B_API_URL}/v1/vms`, {
    headers: { 'x-api-key': `${process.env.E2B_API_KEY}` },
  });
  const [{ pid }] = (await api.json()) as [{ pid: number }];
  const isJailed = fs.statSync(`/proc/${pid}`).uid !== process.getuid?.();
  const isLimited = /vmfork-\d/.test(fs.readFileSync(`/proc/${pid}/cgroup`, 'utf8'));
  expect([isJailed, isLimited]).toEqual([isRoot, isRoot]);
  await woken.kill();
});

const noPython = python ? '' : ' (skipped: VMFORK_TEST_PYTHON does not name a Python that has e2b)';

test.skipIf(noPython)(`Python's SDK reads that template's builds, and runs it${noPython}`, async () => {
  const { stdout } = await promisify(execFile)(python as string, [
    program('e2b_client.py'),
    `${guestTimeoutMs / 1000}`,
  ]);
  expect(JSON.parse(stdout)).toEqual({
    ...{ templates: [['web']], builds: ['ready'], memory: 192, tags: ['default'] },
    ...{ output: 'root hello from Python', killed: true },
  });
});
