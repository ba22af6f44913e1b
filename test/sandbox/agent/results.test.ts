// What a command leaves to its caller when it does not end by itself, and whose rights a request has.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { chmod, mkdir, readFile, writeFile } from 'node:fs/promises';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { PortForwarder } from '#lib/sandbox/agent/index.js';
import { eventually, failure, isRoot, serve, startAgent } from './setup.js';

const asRoot = test.skipIf(!isRoot);
const needsRoot = isRoot ? '' : ' (skipped: it needs root)';

test('a time-out, an abort and too much output each keep the output', async () => {
  const { commands } = await startAgent();
  const script = 'echo partial; echo warning >&2; sleep 100';
  const output = { stdout: 'partial\n', stderr: 'warning\n' };
  const handle = await commands.run(script, { background: true, timeoutMs: 2000 });
  expect(await failure(handle.wait())).toMatchObject({ code: 'TIMEOUT', ...output });
  expect(handle).toMatchObject({ exitCode: 137, error: expect.stringContaining('was killed') });

  const controller = new AbortController();
  const aborted = await commands.run(script, { background: true, signal: controller.signal });
  await eventually(() => aborted).toMatchObject(output);
  controller.abort();
  expect(await failure(aborted.wait())).toMatchObject({ code: 'ABORTED', ...output });

  const flood = await failure(commands.run('yes', { maxOutputBytes: 10 }));
  expect(flood).toMatchObject({ code: 'RESOURCE_LIMIT', stdout: 'y\n'.repeat(5), truncated: true });
});

test('only a command in the foreground has a time limit by default', async () => {
  const { client, commands, pty } = await startAgent();
  const request = vi.spyOn(client.session, 'request');
  await commands.run('true');
  const { pid } = await commands.run('sleep 999', { background: true });
  await commands.connect(pid);
  await pty.create({ cols: 80, rows: 24, onData: () => {} });
  const openings = request.mock.calls.filter(([op]) => op === 'start' || op === 'attach');
  expect(openings.map(([, { timeoutMs }]) => timeoutMs)).toEqual([60_000, 0, 0, 0]);
});

test("a terminal has a UTF-8 locale unless the image has one, and a command has the image's alone", async () => {
  const langIn = async (env) => {
    const { pty, commands } = await startAgent({}, { env });
    let screen = '';
    const onData = (bytes) => (screen += Buffer.from(bytes));
    await (await pty.create({ cols: 80, rows: 24, cmd: 'printf "$LANG"', onData })).wait();
    return [screen, (await commands.run('printf "$LANG"')).stdout];
  };
  expect([await langIn([]), await langIn(['LANG=C'])]).toEqual([
    ['C.UTF-8', ''],
    ['C', 'C'],
  ]);
});

test('a service never waits for a reader', async () => {
  const { commands, files } = await startAgent({ unreadGraceMs: 3_600_000 });
  await (
    await commands.startService(
      'until [ -e go ]; do sleep 0.01; done; head -c 5000000 /dev/zero; : >done',
      {},
    )
  ).disconnect();
  await files.write('go', '');
  await eventually(() => files.exists('done')).toBe(true);
});

test('/etc/hosts gets localhost unless a line maps it', async () => {
  const { client, root } = await startAgent();
  const hosts = join(root, 'etc/hosts');
  await writeFile(
    hosts,
    '# 127.0.0.1 localhost\n10.0.0.1 localhost.test\n::1\tlocalhost ip6-localhost ip6-loopback\r\n',
  );
  await client.afterFork({ hostname: 'me' });
  expect((await readFile(hosts, 'utf8')).split('\n').slice(3)).toEqual([
    '127.0.0.1 localhost',
    '127.0.1.1 me # vmfork',
    '',
  ]);
});

asRoot(`a user that a request names has only its own rights${needsRoot}`, async () => {
  const { files, root, work } = await startAgent({}, { user: 'agent' });
  await writeFile(join(root, 'etc/passwd'), 'agent:x:54321:54321::/:/bin/sh\n');
  await writeFile(join(root, 'etc/group'), 'staff:x:54322:agent\n');
  await mkdir(join(work, 'closed'), { mode: 0o700 });
  await writeFile(join(work, 'secret'), 'hash', { mode: 0o600 });
  await files.write('shared', 'for staff', { user: 'root:staff' });
  await chmod(join(work, 'shared'), 0o640);
  const named = { user: 'agent' };
  for (const attempt of [
    () => files.read('secret', named),
    () => files.write('secret', '', named),
    () => files.write('new', '', named),
    () => files.list('closed', named),
    () => files.makeDir('closed/new', named),
    () => files.rename('secret', 'moved', named),
    () => files.remove('secret', named),
    () => files.watchDir('closed', () => {}, named),
  ]) {
    expect(await failure(attempt())).toMatchObject({ code: 'PERMISSION_DENIED' });
  }
  await files.write('closed/given', '', { owner: 'agent' });
  expect(await files.getInfo('closed/given')).toMatchObject({ owner: 'agent' });
  expect([await files.read('shared', named), await files.read('secret')]).toEqual(['for staff', 'hash']);
});

test.for(['::1', '127.0.1.1'])('a port is reached on %s', async (host, { skip }) => {
  const { client } = await startAgent();
  const server = createServer((socket) => socket.end('here')).listen(0, host);
  onTestFinished(() => server.close());
  await once(server, 'listening').catch(() => skip(`this machine has no ${host}`));
  expect(await text(await client.connectPort(server.address().port))).toBe('here');
});

asRoot(`getHost lets no other user in${needsRoot}`, async () => {
  const { client } = await startAgent();
  let connections = 0;
  const { port } = await serve((socket) => socket.end(`welcome ${++connections}`), { port: 0 });
  await using forwarder = new PortForwarder(client);
  const forwarded = (await forwarder.getHost(port)).split(':')[1];
  const script = `cat </dev/tcp/127.0.0.1/${forwarded} || :`;
  const asUser = async (uid) => (await promisify(execFile)('bash', ['-c', script], { uid, cwd: '/' })).stdout;
  expect([await asUser(54321), await asUser(0)]).toEqual(['', 'welcome 1']);
  const mapped = connect(Number(forwarded), '::ffff:127.0.0.1');
  expect(await text(mapped)).toBe('welcome 2');
});
