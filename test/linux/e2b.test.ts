// A real `vmfork serve` with its defaults, which as root are the jailer and limits, and both of E2B's SDKs.
import { type ChildProcess, execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { findTool } from '#lib/base/run-tool.js';
import { firecrackerPath, fixtures, guestTimeoutMs, runDir } from './fixtures.js';
import { isRoot, program } from './sandboxes.js';

const main = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));
const patient = { timeoutMs: guestTimeoutMs, requestTimeoutMs: guestTimeoutMs };
/** The emulated host takes minutes to load two Node programs and boot three guests, if the machine is busy. */
const setupTimeoutMs = 1_800_000;
const long = { tags: ['long'] };
const python = process.env.VMFORK_TEST_PYTHON;
let server: ChildProcess;
let e2b: typeof import('e2b');

/** BusyBox, and this machine's bash, which the SDKs run. Its profile replaces PATH, as Debian's does. */
async function writeRoot(root: string): Promise<void> {
  const busybox = await findTool({ program: 'busybox', debianPackage: 'busybox-static' });
  const libraries = execFileSync('ldd', ['/bin/bash'], { encoding: 'utf8' }).match(/\/\S+/g) ?? [];
  const copies = [[busybox, '/bin/busybox'], ...['/bin/bash', ...libraries].map((path) => [path, path])];
  for (const [from, to] of copies as [string, string][]) {
    fs.mkdirSync(dirname(join(root, to)), { recursive: true });
    fs.copyFileSync(from, join(root, to));
  }
  for (const name of ['sh', 'cat', 'id', 'httpd', 'sleep', 'mkdir', 'chown', 'chmod', 'tail']) {
    fs.symlinkSync('busybox', join(root, 'bin', name));
  }
  fs.mkdirSync(join(root, 'etc'));
  fs.writeFileSync(
    join(root, 'etc/profile'),
    'PATH=/bin\nfor file in /etc/profile.d/*.sh; do . "$file"; done\n',
  );
}

beforeAll(async () => {
  const dir = join(runDir(), 'e2b');
  await writeRoot(join(dir, 'root'));
  fs.writeFileSync(join(dir, 'index.html'), 'hello');
  // Refilling a pool, like frequent polling, takes the emulated host's only processor from the guests.
  const args = ['serve', '--json', '--port', '0', '--pool', '0', '--dir', join(dir, 'store')];
  args.push(
    '--firecracker',
    firecrackerPath(),
    '--kernel',
    fixtures().vmlinux,
    '--image',
    `busybox=${dir}/root`,
  );
  server = spawn(process.execPath, [main, ...args], { stdio: ['ignore', 'pipe', 'inherit'] });
  let printed = '';
  for await (const line of createInterface(server.stdout as NodeJS.ReadableStream)) {
    printed += line;
    if (line === '}') break;
  }
  for (const [name, value] of Object.entries({ ...JSON.parse(printed), E2B_DOMAIN: 'localhost' })) {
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

test(
  "JavaScript's SDK runs, forks, pauses and reaches the service of a template that it built",
  long,
  async () => {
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
    const page = async (path: string) =>
      (await fetch(process.env.E2B_SANDBOX_URL + path, { headers })).text();
    expect([await page('/'), await page('/note')]).toEqual(['hello', 'before']);

    const api = await fetch(`${process.env.E2B_API_URL}/v1/vms`, {
      headers: { 'x-api-key': `${process.env.E2B_API_KEY}` },
    });
    const [{ pid }] = (await api.json()) as [{ pid: number }];
    const isJailed = fs.statSync(`/proc/${pid}`).uid !== process.getuid?.();
    const isLimited = /vmfork-\d/.test(fs.readFileSync(`/proc/${pid}/cgroup`, 'utf8'));
    expect([isJailed, isLimited]).toEqual([isRoot, isRoot]);
    await woken.kill();
  },
);

const noPython = python ? '' : ' (skipped: VMFORK_TEST_PYTHON does not name a Python that has e2b)';

test.skipIf(noPython)(`Python's SDK reads that template's builds, and runs it${noPython}`, long, async () => {
  const { stdout } = await promisify(execFile)(python as string, [
    program('e2b_client.py'),
    `${guestTimeoutMs / 1000}`,
  ]);
  expect(JSON.parse(stdout)).toEqual({
    ...{ templates: [['web']], builds: ['ready'], memory: 192, tags: ['default'] },
    ...{ output: 'root hello from Python', killed: true },
  });
});
