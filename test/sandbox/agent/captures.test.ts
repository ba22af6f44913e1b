import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { readFile, writeFile } from 'node:fs/promises';
import { connect } from 'node:net';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { setTimeout } from 'node:timers/promises';
import { promisify } from 'node:util';
import { describe, expect, test } from 'vitest';
import { packageRoot } from '#lib/base/programs.js';
import { dialUnixSocket } from '#lib/sandbox/agent/index.js';
import {
  clientFor,
  cuttingProxy,
  digest,
  eventually,
  failure,
  headerReader,
  seededBytes,
  serve,
  startAgent,
} from './setup.js';

const counted = (count) => Array.from({ length: count }, (_, index) => `€${index + 1}\n`).join('');

describe.each([1, 2])('with connections cut at random bytes, seed %i', (seed) => {
  test('no byte is lost or repeated, and each request runs once', async () => {
    const { socket, work } = await startAgent();
    const proxy = await cuttingProxy(socket, seed, [1000, 300_000, 1_500_000]);
    const { commands, files, client } = clientFor(proxy.socket);
    const bytes = seededBytes(seed, 3_000_000);

    const child = await commands.spawn(['cat']);
    child.stdin.end(bytes);
    const { port } = await serve((peer) => peer.pipe(peer), { port: 0 });
    const tunnel = (await client.connectPort(port)).end(bytes);
    const copies = await Promise.all([
      buffer(child.stdout),
      buffer(tunnel),
      files.write('file', bytes).then(() => files.read('file', { format: 'bytes' })),
    ]);
    expect(copies.map(digest)).toEqual(Array(3).fill(digest(bytes)));
    const cutsOfStreams = proxy.cuts;
    expect(cutsOfStreams).toBeGreaterThan(30);

    proxy.limits = [400, 1200, 2000];
    client.interrupt();
    client.resume();
    for (let round = 1; round <= 20; round++) {
      const [made] = await Promise.all([files.makeDir(`d${round}`), commands.run(`echo €${round} >> log`)]);
      expect(made).toBe(true);
      await files.rename(`d${round}`, `e${round}`);
    }
    expect(await readFile(join(work, 'log'), 'utf8')).toBe(counted(20));
    expect(proxy.cuts - cutsOfStreams).toBeGreaterThan(30);
  });
});

describe('across a capture', () => {
  test("the parent's stream carries on, and requests wait without timing out", async () => {
    const { client, commands, files } = await startAgent();
    let captures = 0;
    const onStdout = () => {
      captures++;
      client.interrupt();
      setTimeout(1).then(() => client.resume());
    };
    const { stdout } = await commands.run(['seq', '-f', '€%.0f', '300000'], { onStdout });
    expect(digest(stdout)).toBe(digest(counted(300_000)));
    expect(captures).toBeGreaterThan(5);

    await client.ping();
    client.interrupt();
    client.interrupt();
    const waiting = files.exists('.', { requestTimeoutMs: 1 }).catch((error) => error.code);
    const patient = files.exists('.');
    client.resume();
    expect(await Promise.race([waiting, patient, setTimeout(50, 'still waiting')])).toBe('still waiting');
    client.resume();
    expect(await patient).toBe(true);
  });

  test("each generation continues from where its parent's reader was", async () => {
    const { socket, commands: first } = await startAgent();
    const started = await first.run(['cat'], { background: true, stdin: true });
    const text = Buffer.from(counted(60_000));
    // This ends within a character.
    await started.sendStdin(text.subarray(0, 6));
    await eventually(() => started.stdout).toBe('€1\n');
    await started.disconnect();
    await first.sendStdin(started.pid, text.subarray(6));
    await first.closeStdin(started.pid);

    let seen = started.stdout;
    let positions = [];
    for (let generation = 0; generation < 2; generation++) {
      const { client, commands } = clientFor(socket, { positions: JSON.parse(JSON.stringify(positions)) });
      expect(await commands.list({ includeFinished: true })).toMatchObject([{ pid: started.pid }]);
      // The guest has had no acknowledgement of what this callback is given.
      const onStdout = (part) => {
        seen += part;
        positions = client.interrupt();
        client.close();
      };
      const handle = await commands.connect(started.pid, { onStdout });
      await expect(handle.wait()).rejects.toMatchObject({ code: 'CLOSED' });
    }
    const last = await clientFor(socket, { positions }).commands.connect(started.pid);
    const { stdout } = await last.wait();
    expect(stdout).not.toBe('');
    expect(digest(seen + stdout)).toBe(digest(text));
    expect(last.skippedBytes).toBe(0);
  });

  test('a child gets what lay unread in a byte stream of the parent', async () => {
    const { socket, client, commands } = await startAgent();
    const child = await commands.spawn('echo abcdef; read line');
    await once(child.stdout, 'readable');
    expect(String(child.stdout.read(2))).toBe('ab');
    const heir = await clientFor(socket, { positions: client.interrupt() }).commands.attach(child.pid);
    heir.stdin.write('\n');
    expect(String(await buffer(heir.stdout))).toBe('cdef\n');
  });

  test('an inherited command that nobody reads finishes, and keeps only its last output', async () => {
    const { socket, client, commands } = await startAgent();
    const { pid } = await commands.spawn('head -c 30000000 /dev/zero; echo end');
    const child = clientFor(socket, { positions: client.interrupt(), unreadGraceMs: 20 });
    await eventually(() => child.commands.list({ includeFinished: true })).toMatchObject([{ exitCode: 0 }]);
    const handle = await child.commands.connect(pid);
    const { stdout } = await handle.wait();
    expect(stdout.slice(-5)).toBe('\0end\n');
    expect(stdout.length).toBeLessThan(2.2 * 2 ** 20);
    expect(handle.skippedBytes + stdout.length).toBe(30_000_004);
  });

  test('finished commands are forgotten by age and by size', async () => {
    const { socket, commands } = await startAgent();
    for (let count = 0; count < 20; count++) {
      await (await commands.spawn(['head', '-c', '1000000', '/dev/zero'])).disconnect();
    }
    const remembered = (through) => through.list({ includeFinished: true });
    await eventually(() => remembered(commands)).toMatchObject(Array(16).fill({ exitCode: 0 }));
    const forgetful = clientFor(socket, { retentionMs: 10 });
    await eventually(() => remembered(forgetful.commands)).toEqual([]);
  });

  test('a client that was replaced is told so, and does not run its requests twice', async () => {
    const { socket, client, commands } = await startAgent();
    const handle = await commands.run('sleep 100', { background: true });
    const successor = clientFor(socket);
    await successor.client.ping();
    await expect(handle.wait()).rejects.toMatchObject({ code: 'INVALID_STATE' });
    await expect(client.ping()).rejects.toMatchObject({ code: 'INVALID_STATE' });
    expect(await successor.commands.list()).toMatchObject([{ pid: handle.pid }]);
  });

  test('reset rejects all that is open, and the client goes on at the new path', async () => {
    const [before, after] = [await startAgent(), await startAgent()];
    let path = before.socket;
    const { client, commands, files } = clientFor('', { dial: dialUnixSocket(() => path) });
    await files.write('file', Buffer.alloc(2_000_000));
    const stream = await files.read('file', { format: 'stream' });
    const handle = await commands.run('sleep 100', { background: true });
    const blocked = await commands.spawn('yes & yes >&2');
    const error = new Error('rolled back');
    client.reset(error);
    path = after.socket;
    for (const open of [
      handle.wait(),
      handle.kill(),
      blocked.wait(),
      buffer(blocked.stdout),
      buffer(stream),
    ]) {
      open.catch(() => {});
      expect(await failure(open)).toBe(error);
    }
    expect((await commands.run('pwd')).stdout).toBe(`${after.work}\n`);
    client.close();
    client.reset(error);
    await expect(client.ping()).rejects.toMatchObject({ code: 'CLOSED' });
  });
});

describe('afterFork', () => {
  const writeHook = (root, script, mode = 0o755) =>
    writeFile(join(root, 'etc/vmfork/after-fork'), `#!/bin/sh\n${script}\n`, { mode });

  test('writes the identity under the root, and leaves the host alone', async () => {
    const { client, root } = await startAgent();
    const read = (name) => readFile(join(root, 'etc', name), 'utf8');
    const ownName = hostname();
    await writeFile(join(root, 'etc/hosts'), '10.0.0.9 other');
    await client.afterFork({ hostname: 'one' });
    expect(await read('machine-id')).toMatch(/^[0-9a-f]{32}\n$/);
    await client.afterFork({ hostname: 'two', machineId: 'a'.repeat(32) });
    await client.configureNetwork({ address: '192.0.2.2', prefix: 30, dns: ['192.0.2.1', '2001:db8::1'] });
    await client.setTime();
    await client.sync();
    expect(await Promise.all(['hostname', 'machine-id', 'hosts', 'resolv.conf'].map(read))).toEqual([
      'two\n',
      `${'a'.repeat(32)}\n`,
      '10.0.0.9 other\n127.0.0.1 localhost\n::1 localhost\n::1 ip6-localhost\n::1 ip6-loopback\n127.0.1.1 two # vmfork\n',
      'nameserver 192.0.2.1\nnameserver 2001:db8::1\n',
    ]);
    expect(hostname()).toBe(ownName);
    for (const wrong of [{ hostname: 'a\nb' }, { machineId: 'x' }, { entropy: Buffer.alloc(8) }]) {
      await expect(client.afterFork({ hostname: 'h', ...wrong })).rejects.toThrow(RangeError);
    }
  });

  test('runs the hook once, after the rest, however often the connection breaks', async () => {
    const { client, root, work } = await startAgent();
    await writeHook(root, `echo $WHO $(cat ${root}/etc/hostname) >> ${work}/log; sleep 0.1`);
    const breaking = setInterval(() => [client.interrupt(), client.resume()], 15);
    await client
      .afterFork({ hostname: 'name', envs: { WHO: 'child' } })
      .finally(() => clearInterval(breaking));
    expect(await readFile(join(work, 'log'), 'utf8')).toBe('child name\n');
  });

  test('fails with the output of a hook that fails, hangs or cannot run', async () => {
    const { client, root } = await startAgent();
    await writeHook(root, 'head -c 5000000 /dev/zero; echo no database >&2; exit 4');
    const error = await failure(client.afterFork({ hostname: 'h' }));
    expect(error).toMatchObject({ code: 'HOOK_FAILED', exitCode: 4 });
    expect(error.message).toMatch(/no database$/);
    expect(error.output.length).toBeLessThan(20_000);
    await writeHook(root, 'sleep 100');
    await expect(client.afterFork({ hostname: 'h', hookTimeoutMs: 20 })).rejects.toThrow('more than 20 ms');

    const other = await startAgent();
    await writeHook(other.root, '', 0o644);
    await expect(other.client.afterFork({ hostname: 'h' })).rejects.toMatchObject({
      code: 'PERMISSION_DENIED',
    });
  });

  test('needs no earlier reply, and sets the clock again after a slow one', async () => {
    const { socket } = await startAgent();
    const requests = [];
    const gate = await serve((host) => {
      const guest = connect(socket).on('error', () => {});
      const read = headerReader();
      host.pipe(guest);
      host.on('data', (chunk) => {
        for (const frame of read(chunk)) {
          if (!frame.has('op')) continue;
          requests.push({ op: frame.text('op'), timeMs: frame.integer('timeMs') });
          // The guest's replies, the greeting's included, are held back until now.
          if (requests.length === 1) setTimeout(300).then(() => guest.pipe(host));
        }
      });
    });
    await clientFor(gate).client.afterFork({ hostname: 'h', time: new Date(5000) });
    const [first, second] = requests;
    expect([first.op, second.op]).toEqual(['afterFork', 'setTime']);
    expect(second.timeMs).toBeGreaterThan(first.timeMs + 250);
    expect(second.timeMs).toBeLessThan(1e6);
  });
});

test('an idle client and a listening forwarder let the process exit', async () => {
  const { socket } = await startAgent();
  const script = `
    import { AgentClient, Commands, dialUnixSocket, PortForwarder } from '#lib/sandbox/agent/index.js';
    const client = new AgentClient({ dial: dialUnixSocket(process.argv[1]), requestTimeoutMs: 1e9 });
    const commands = new Commands(client);
    await new PortForwarder(client).getHost(1);
    await (await commands.run('sleep 1000', { background: true, timeoutMs: 1e9 })).disconnect();
    console.log((await commands.run('sleep 0.1; echo done', { timeoutMs: 1e9 })).stdout.trim());`;
  const args = ['--input-type=module', '-e', script, socket];
  expect((await promisify(execFile)(process.execPath, args, { cwd: packageRoot })).stdout).toBe('done\n');
});
