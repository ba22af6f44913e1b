// What commit 8f0047a stored, with that commit's agent inside, goes on under today's code.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, beforeEach, expect, onTestFinished, test } from 'vitest';
import type { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';
import { fixtures, type Release, runDir } from './fixtures.js';
import { ask, expectedChecksum } from './holder.js';
import { clockError, create, inNewProcess, openHost, patient, patientBuild, sh } from './sandboxes.js';

const mib = 16;
const dir = () => join(runDir(), 'released-store');
let host: Host;
let stored: { pid: number; suspended: string };

beforeAll(async () => {
  const { release } = fixtures();
  if (typeof release === 'string') return;
  const order = JSON.stringify({ release, dir: dir(), mib, patience: patientBuild });
  stored = (await inNewProcess('store-with-release.mjs', order)) as typeof stored;
  host = await openHost({ dir: dir() });
  return () => host.close();
});

beforeEach(({ skip }) => {
  const { release } = fixtures();
  skip(typeof release === 'string', release as string);
});

async function expectPython(box: Sandbox, ...marks: string[]): Promise<void> {
  expect(await ask(box, stored.pid, 'marks')).toBe(marks.join());
  expect(await ask(box, stored.pid, 'checksum')).toBe(expectedChecksum(mib, marks));
}

/** Changes both Python's memory and the disk. */
async function mark(box: Sandbox, word: string): Promise<void> {
  await ask(box, stored.pid, `mark ${word}`);
  await sh(box, `printf ,${word} >>/state; sync`);
}

async function expectState(box: Sandbox, ...marks: string[]): Promise<void> {
  await expectPython(box, ...marks);
  const read = 'dd if=/state iflag=direct status=none; read -r name </etc/hostname; echo " $name $ORIGIN"';
  expect(await sh(box, read)).toBe(`${marks.join()} ${box.id} release`);
}

test('a stored sandbox keeps its Python process through fork, rollback, suspend and wake', async () => {
  expect(await host.snapshots.verify('stored')).toMatchObject({ ok: true });
  const box = await create(host, 'stored');
  await expectState(box, 'stored');
  await mark(box, 'restored');

  await using fork = await box.fork({ count: 2, strategy: 'live' });
  const [child, sibling] = fork.children;
  await mark(box, 'parent');
  await mark(child, 'child');
  await expectState(sibling, 'stored', 'restored');
  await expectState(child, 'stored', 'restored', 'child');
  await expectState(box, 'stored', 'restored', 'parent');
  await sibling.kill();

  await child.rollback(fork.snapshot);
  await expectState(child, 'stored', 'restored');
  await box.rollback('stored');
  await expectState(box, 'stored');
  await box.kill();

  await mark(child, 'asleep');
  await child.suspend();
  await using other = await openHost({ dir: dir() });
  const woken = await Sandbox.wake(other, child.id);
  await expectState(woken, 'stored', 'restored', 'asleep');
  expect(await clockError(woken)).toBeLessThan(1000);
});

test('a sandbox that the release suspended wakes, and its agent serves files, terminals and ports', async () => {
  const box = await Sandbox.wake(host, stored.suspended);
  onTestFinished(() => box.kill());
  await expectPython(box, 'stored', 'suspended');

  const digest = (bytes: Uint8Array) => createHash('sha256').update(bytes).digest('hex');
  const agent = readFileSync(join((fixtures().release as Release).dir, 'build/Release/vmfork-agent'));
  expect(digest(await box.files.read('/proc/1/exe', { format: 'bytes' }))).toBe(digest(agent));

  await box.files.makeDir('/work');
  await box.files.rename('/state', '/work/state');
  expect(await box.files.list('/work')).toMatchObject([{ name: 'state', size: 6 }]);
  await box.files.remove('/work');
  expect(await box.files.exists('/work')).toBe(false);
  expect(await box.commands.list()).toMatchObject([{ pid: stored.pid, cmd: 'python3' }]);

  let screen = '';
  const onData = (bytes: Uint8Array) => (screen += Buffer.from(bytes));
  const cmd = ['sh', '-c', 'read -r line; stty size'];
  const terminal = await box.pty.create({ cols: 80, rows: 24, cmd, onData, ...patient });
  await box.pty.resize(terminal.pid, { cols: 100, rows: 40 });
  await box.pty.sendInput(terminal.pid, '\n');
  await terminal.wait();
  expect(screen).toContain('40 100');

  const serve = `import socket
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
client = server.accept()[0]
client.recv(4096)
client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nserved")`;
  await using server = await box.commands.spawn(['python3', '-ISc', serve]);
  await once(server.stdout, 'data');
  expect(await (await fetch(`http://${await box.getHost(8000)}/`)).text()).toBe('served');
});
