import { existsSync, readFileSync, statSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import { gzipSync } from 'node:zlib';
import { AuthenticationError, FileNotFoundError, InvalidArgumentError, TimeoutError } from 'e2b';
import { expect, test } from 'vitest';
import { Watchers } from '#lib/e2b/envd/watchers.js';
import { awkwardNames, digest, eventually, failure, seededBytes } from '../sandbox/agent/setup.js';
import { apiKey, envelope, guestHeaders, simulatedGateway, withKey } from './setup.js';

test('commands and terminals run, take input, time out and are killed', async () => {
  const { create, work, ask, logged } = await simulatedGateway();
  const box = await create({ envs: { HIDDEN: 'private-value' } });
  const { commands, pty } = box;
  const result = await commands.run('pwd; echo $A >&2 # private-command', {
    cwd: work,
    envs: { A: 'private ü' },
  });
  expect(result).toMatchObject({ exitCode: 0, stdout: `${work}\n`, stderr: 'private ü\n' });
  expect(await failure(commands.run('exit 3'))).toMatchObject({ exitCode: 3, error: 'exit status 3' });
  await expect(commands.run('true', { cwd: join(work, 'absent') })).rejects.toThrow(InvalidArgumentError);
  await expect(commands.run('true', { user: 'no-such-user' })).rejects.toThrow(AuthenticationError);
  await expect(commands.run('sleep 600', { timeoutMs: 300 })).rejects.toThrow(TimeoutError);
  await eventually(() => commands.list()).toEqual([]);

  const cat = await commands.run('cat', { background: true, stdin: true, envs: { B: '2' } });
  expect(await commands.list()).toMatchObject([
    { pid: cat.pid, args: ['-l', '-c', 'cat'], envs: { B: '2' } },
  ]);
  await cat.disconnect();
  await commands.sendStdin(cat.pid, 'one ');
  const pieces = [
    { start: { process: { pid: cat.pid } } },
    { keepalive: {} },
    { data: { input: { stdin: btoa('two') } } },
  ];
  const streaming = { ...guestHeaders(box), 'content-type': 'application/connect+json' };
  await ask('POST', '/process.Process/StreamInput', streaming, Buffer.concat(pieces.map(envelope)));
  await commands.closeStdin(cat.pid);
  expect((await (await commands.connect(cat.pid)).wait()).stdout).toBe('one two');

  const sleeper = await commands.run('sleep 600', { background: true });
  expect([await sleeper.kill(), await commands.list(), await sleeper.kill()]).toEqual([true, [], false]);
  expect(await failure(sleeper.wait())).toMatchObject({ exitCode: -1, error: 'signal: killed' });
  await expect(commands.connect(2 ** 30)).rejects.toThrow('no such process');

  const launch = envelope({ process: { cmd: 'sleep', args: ['600'] }, tag: 'nap' });
  const tagged = ask(
    'POST',
    '/process.Process/Start',
    { ...streaming, 'keepalive-ping-interval': '1' },
    launch,
  );
  let screen = '';
  const onData = (bytes) => {
    screen += Buffer.from(bytes);
  };
  const shell = await pty.create({ cols: 80, rows: 24, onData, envs: { HISTFILE: join(work, 'history') } });
  await shell.disconnect();
  const same = await pty.connect(shell.pid, { onData });
  await pty.resize(shell.pid, { cols: 99, rows: 33 });
  await pty.sendInput(shell.pid, Buffer.from('stty size; sleep 1.5; exit\n'));
  expect([(await same.wait()).exitCode, screen]).toEqual([0, expect.stringContaining('33 99')]);
  const term = { process: { tag: 'nap' }, signal: 'SIGNAL_SIGTERM' };
  await ask('POST', '/process.Process/SendSignal', guestHeaders(box), term);
  expect((await tagged).text).toMatch(/"start".*"keepalive".*signal: terminated/s);

  await fetch(await box.downloadUrl(join(work, 'absent')));
  const log = logged.map((line) => JSON.stringify(JSON.parse(line))).join('\n');
  expect(log).toContain('GET /files');
  for (const secret of [apiKey, box.envdAccessToken, 'private', 'v1_']) expect(log).not.toContain(secret);
});

test('files are written, read, listed, moved and watched', async () => {
  const { create, work, openStreams } = await simulatedGateway();
  const { files, commands } = await create();
  const [path, large] = [join(work, 'a/b'), seededBytes(1, 3_000_000)];
  for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
    expect(await files.write(path, new Blob([large]), options)).toMatchObject({
      name: 'b',
      type: 'file',
      path,
    });
    expect(digest(await files.read(path, { format: 'bytes' }))).toBe(digest(large));
    await files.write(path, '', options);
    expect(await files.read(path)).toBe('');
  }
  const several = awkwardNames.map((name) => ({ path: join(work, 'odd', name), data: name }));
  expect((await files.write(several)).map(({ name }) => name)).toEqual(awkwardNames);
  for (const { path, data } of several) expect(await files.read(path)).toBe(data);
  await files.write('relative', 'here');
  expect((await commands.run('cat relative')).stdout).toBe('here');
  expect(await files.read('/proc/self/status')).toContain('Pid:');

  symlinkSync('a', join(work, 'link'));
  expect(await files.getInfo(join(work, 'link'))).toMatchObject({ symlinkTarget: join(work, 'a') });
  expect([await files.makeDir(join(work, 'd')), await files.makeDir(join(work, 'd'))]).toEqual([true, false]);
  expect(await files.rename(path, join(work, 'd/c'))).toMatchObject({ name: 'c', size: 0 });
  await files.remove(join(work, 'odd'));
  expect((await files.list(work, { depth: 2 })).map(({ name }) => name)).toEqual(['a', 'd', 'c', 'link']);
  expect(await files.exists(path)).toBe(false);
  await expect(files.read(path)).rejects.toThrow(FileNotFoundError);
  await expect(files.read(work)).rejects.toThrow(InvalidArgumentError);
  await expect(files.write(work, new Blob([large]))).rejects.toThrow(InvalidArgumentError);
  await expect(files.list(join(work, 'd/c'))).rejects.toThrow('not a directory');
  await expect(files.remove('')).rejects.toThrow('path is missing');
  await expect(files.read(path, { user: 'no-such-user' })).rejects.toThrow(AuthenticationError);
  const metadata = { author: 'a = "b"', empty: '' };
  expect(await files.write(path, '', { metadata })).toMatchObject({ metadata });
  expect(await files.getInfo(path)).toMatchObject({ metadata });
  await expect(files.write(path, '', { metadata: { a: 'b'.repeat(4096) } })).rejects.toThrow('4096 bytes');
  await files.write(path, '');
  expect((await files.getInfo(path)).metadata).toBeUndefined();
  await files.remove(path);

  const events = [];
  const watch = await files.watchDir(work, (event) => events.push(event), {
    recursive: true,
    includeEntry: true,
  });
  await files.write(path, 'new');
  await eventually(() => events[0]).toMatchObject({ name: 'a/b', type: 'create', entry: { path } });
  await watch.stop();
  await expect(files.watchDir(path, () => {})).rejects.toThrow('not a directory');
  await eventually(openStreams).toBe(0);
});

test('polls give the events of a write, each once', async () => {
  const { create, work, ask } = await simulatedGateway();
  const box = await create();
  const rpc = async (method: string, body: object) =>
    (await ask('POST', `/filesystem.Filesystem/${method}`, guestHeaders(box), body)).json;
  const watcher = await rpc('CreateWatcher', { path: work, includeEntry: true });
  await box.files.write(join(work, 'a'), 'new');
  const events = [];
  while (events.length < 2) events.push(...((await rpc('GetWatcherEvents', watcher)).events ?? []));
  expect(events).toMatchObject([
    { type: 'EVENT_TYPE_CREATE', name: 'a' },
    { type: 'EVENT_TYPE_WRITE', entry: { name: 'a' } },
  ]);
});

test('a poll takes the events that arrive during its round trips to the guest', async () => {
  const watchers = new Watchers({ hold() {} });
  const changes = new PassThrough({ objectMode: true });
  const id = await watchers.add('box', async () => changes);
  const onTheirWay = [undefined, { name: 'a' }, { name: 'b' }];
  const roundTrip = async () => {
    const change = onTheirWay.shift();
    if (change) changes.write(change);
    await setImmediate();
  };
  expect(await watchers.take('box', id, roundTrip)).toEqual([{ name: 'a' }, { name: 'b' }]);
  watchers.close();
});

test('a token or a signature opens its own sandbox, path and operation alone', async () => {
  const { create, work, ask, url, restart } = await simulatedGateway();
  const [box, other] = [await create(), await create()];
  const list = async (headers) => (await ask('POST', '/process.Process/List', headers, {})).status;
  const { 'x-access-token': token, ...named } = guestHeaders(box);
  expect(await list({ 'x-access-token': token })).toBe(200);
  expect(await list({ host: box.getHost(49983), 'x-access-token': token })).toBe(200);
  const forged = token.replace(box.sandboxId, other.sandboxId);
  for (const headers of [
    named,
    { ...named, ...withKey },
    { ...named, 'x-access-token': other.envdAccessToken },
    { host: other.getHost(49983), ...guestHeaders(box) },
    { 'x-access-token': forged },
  ]) {
    expect(await list(headers)).toBe(401);
  }
  expect((await ask('GET', '/v2/sandboxes', { 'x-api-key': token })).status).toBe(401);
  expect((await ask('GET', `/sandboxes/${box.sandboxId}`, { ...named, ...withKey })).status).toBe(200);

  const { watcherId } = (
    await ask('POST', '/filesystem.Filesystem/CreateWatcher', guestHeaders(box), { path: work })
  ).json;
  const poll = (who) =>
    ask('POST', '/filesystem.Filesystem/GetWatcherEvents', guestHeaders(who), { watcherId });
  expect([(await poll(other)).status, (await poll(box)).status]).toEqual([404, 200]);

  const path = join(work, 'a+b c');
  const [up, down] = [
    await box.uploadUrl(path),
    await box.downloadUrl(path, { useSignatureExpiration: 600 }),
  ];
  expect(new URL(up).origin).toBe(url);
  await restart();
  const form = new FormData();
  form.append('file', 'signed');
  expect((await ask('POST', up.slice(url.length), {}, 'raw')).status).toBe(200);
  expect((await fetch(up, { method: 'POST', body: form })).status).toBe(200);
  expect(await (await fetch(down)).text()).toBe('signed');
  const late = await box.downloadUrl(path, { useSignatureExpiration: -10 });
  const wrong = [
    up,
    late,
    down.replace('path=', 'path=x'),
    `${down}&username=root`,
    down.replace(/tion=\d/, 'tion=9'),
  ];
  const statuses = await Promise.all(wrong.map(async (each) => (await fetch(each)).status));
  expect(statuses).toEqual(wrong.map(() => 401));
  expect(await (await fetch(late)).json()).toEqual({ code: 401, message: 'signature is already expired' });
  expect((await ask('GET', down.slice(url.length), { 'e2b-sandbox-id': other.sandboxId })).status).toBe(401);
});

test('bodies, uploads and streams have limits, and a cut upload changes nothing', async () => {
  const limits = { bodyBytes: 10_000, uploadBytes: 100_000, uploadFiles: 3, streams: 2 };
  const { create, work, ask, send, openStreams } = await simulatedGateway({ limits });
  const box = await create();
  const path = join(work, 'kept');
  await box.files.write(path, 'old');
  const post = (headers, body) =>
    ask('POST', `/files?path=${path}`, { ...guestHeaders(box), ...headers }, body);
  const excess = Buffer.alloc(200_000);
  expect((await post({}, excess)).status).toBe(413);
  expect((await post({ 'transfer-encoding': 'chunked' }, excess)).status).toBe(413);
  expect((await post({ 'content-encoding': 'gzip' }, gzipSync(excess))).status).toBe(413);
  expect((await post({ 'content-encoding': 'gzip' }, gzipSync('text').subarray(0, -3))).status).toBe(400);
  const cut = send('POST', `/files?path=${path}`, { ...guestHeaders(box), 'content-length': 9 }, 'new');
  await eventually(openStreams).toBe(1);
  cut.on('error', () => {}).destroy();
  await eventually(openStreams).toBe(0);
  expect(await box.files.read(path)).toBe('old');
  const four = [1, 2, 3, 4].map((name) => ({ path: join(work, `${name}`), data: '' }));
  await expect(box.files.write(four)).rejects.toThrow('may have 3 files');
  await expect(create({ envs: { A: 'a'.repeat(20_000) } })).rejects.toThrow('413');
  await expect(box.commands.run(`: ${'a'.repeat(20_000)}`)).rejects.toThrow('10000');

  const jobs = await Promise.all([1, 2].map(() => box.commands.run('sleep 600', { background: true })));
  const full = await post({}, 'more');
  expect([full.status, full.headers['retry-after']]).toEqual([429, '2']);
  for (const job of jobs) expect(await job.kill()).toBe(true);
  await eventually(openStreams).toBe(0);
});

test('a slow reader stalls its command, and one that hangs up does not kill it', async () => {
  const { create, work, startUnread, openStreams } = await simulatedGateway();
  const box = await create();
  const copy = join(work, 'copy');
  const reply = await startUnread(box, `head -c 400000000 /dev/zero | tee ${copy}`);
  const isStalled = async () => {
    const before = existsSync(copy) && statSync(copy).size;
    await sleep(300);
    return before > 0 && before === statSync(copy).size;
  };
  await eventually(isStalled).toBe(true);
  // Most of that is in the kernel's buffers.
  expect(readFileSync(copy).length).toBeLessThan(40_000_000);
  reply.destroy();
  await eventually(openStreams).toBe(0);
  const [{ pid }] = await box.commands.list();
  expect(await box.commands.kill(pid)).toBe(true);
});
