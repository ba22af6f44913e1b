import { execFileSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { mkdir, readdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { setTimeout } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { VmforkError } from '#lib/base/errors.js';
import { CommandExitError } from '#lib/sandbox/agent/index.js';
import { awkwardNames, digest, eventually, failure, isRoot, seededBytes, startAgent } from './setup.js';

const isAlive = (pid) => existsSync(`/proc/${pid}`);

describe('commands.run', () => {
  test('gives the output of a script', async () => {
    const { commands } = await startAgent();
    const result = await commands.run('echo out; echo err >&2; cat');
    expect(result).toEqual({ exitCode: 0, stdout: 'out\n', stderr: 'err\n' });
  });

  test('throws CommandExitError for an exit status or a signal', async () => {
    const { commands } = await startAgent();
    const error = await failure(commands.run('echo some; echo why >&2; exit 3'));
    expect(error).toBeInstanceOf(CommandExitError);
    expect(error).toBeInstanceOf(VmforkError);
    expect(error).toMatchObject({ code: 'COMMAND_FAILED', exitCode: 3, stdout: 'some\n', stderr: 'why\n' });
    expect(error.message).toBe('The command failed with exit status 3.\nwhy');
    expect(await failure(commands.run('kill -TERM $$'))).toMatchObject({ exitCode: 143, signal: 'SIGTERM' });
    expect(await failure(commands.run('--version'))).toMatchObject({ exitCode: 127 });
  });

  test('keeps arguments, variables and directories as text', async () => {
    const { commands, work } = await startAgent();
    const args = [...awkwardNames, ''];
    expect((await commands.run(['printf', '%s\\0', ...args])).stdout).toBe(`${args.join('\0')}\0`);
    for (const name of awkwardNames) {
      await mkdir(join(work, name));
      const { stdout } = await commands.run('printf %s "$PWD|$X"', { cwd: name, envs: { X: name } });
      expect(stdout).toBe(`${join(work, name)}|${name}`);
    }
  });

  test("layers its variables over the sandbox's and the image's, and leaks none of the agent's", async () => {
    const { commands, client } = await startAgent({}, { env: ['A=image', 'B=image', 'C=image=1'] });
    await client.afterFork({ hostname: 'h', envs: { A: 'box', B: 'box' } });
    const lines = (await commands.run(['env'], { envs: { A: 'call' } })).stdout.trim().split('\n');
    expect(lines.slice(0, 3)).toEqual(['A=call', 'B=box', 'C=image=1']);
    expect(lines.slice(3).map((line) => line.split('=')[0])).toEqual([
      'HOME',
      'HOSTNAME',
      'LOGNAME',
      'PATH',
      'USER',
    ]);
    const descriptors = execFileSync('ls', ['/proc/self/fd'], { encoding: 'utf8' });
    expect((await commands.run(['ls', '/proc/self/fd'])).stdout).toBe(descriptors);
  });

  test('says what is missing', async () => {
    const { commands } = await startAgent();
    for (const [cmd, options, code] of [
      [['absent-thing'], {}, 'FILE_NOT_FOUND'],
      ['true', { cwd: 'absent-thing' }, 'FILE_NOT_FOUND'],
      ['true', { user: 'absent-thing' }, 'NOT_FOUND'],
    ]) {
      const message = expect.stringContaining('absent-thing');
      await expect(commands.run(cmd, options)).rejects.toMatchObject({ code, message });
    }
    await expect(commands.connect(1)).rejects.toMatchObject({ code: 'NOT_FOUND' });
    expect(await commands.kill(2 ** 31 - 1)).toBe(false);
  });

  test('refuses wrong arguments before anything runs', async () => {
    const { commands, work } = await startAgent();
    const wrong = [{ timeout: 1 }, { envs: { A: 1 } }, { envs: ['A=1'] }, { onStdout: 1 }, { stdin: 1 }];
    for (const options of wrong) await expect(commands.run('touch x', options)).rejects.toThrow(TypeError);
    for (const options of [{ timeoutMs: -1 }, { envs: { 'A=': '' } }, { envs: { A: 'x'.repeat(2 ** 20) } }]) {
      await expect(commands.run('touch x', options)).rejects.toThrow(RangeError);
    }
    for (const cmd of [[], 'a\0b', ['echo', 1], 5])
      await expect(commands.run(cmd)).rejects.toThrow(TypeError);
    expect(await readdir(work)).toEqual([]);
  });

  test.skipIf(!isRoot)('runs as a user of the image (needs root)', async () => {
    const { commands, files, root } = await startAgent({}, { user: 'ann' });
    await writeFile(join(root, 'etc/passwd'), `broken\nann:x:54321:54322::${root}/ann:/bin/sh\n`);
    await writeFile(join(root, 'etc/group'), 'anns:x:54322:\nextra:x:54323:bob,ann\n');
    const who = async (user) =>
      (await commands.run('echo $(id -u; id -G) $HOME >/dev/stdout', { user })).stdout;
    expect(await who()).toBe(`54321 54322 54323 ${root}/ann\n`);
    expect(await who('54321:extra')).toBe(`54321 54323 ${root}/ann\n`);
    expect(await who('54400')).toBe('54400 0 /\n');
    await files.write('~/deep/file', '');
    await files.write('by-root', '', { user: 'root' });
    expect(await files.getInfo(`${root}/ann/deep`)).toMatchObject({ owner: 'ann', group: 'anns' });
    expect(await files.getInfo('by-root')).toMatchObject({ owner: 'root', group: 'root' });
  });

  test('passes on whole characters when they arrive byte by byte', async () => {
    const { commands } = await startAgent();
    const parts = [];
    const handle = await commands.run(['cat'], {
      background: true,
      stdin: true,
      onStdout: (p) => parts.push(p),
    });
    for (const byte of [...Buffer.from('é€🙂a'), 0xff, 0xe2]) {
      await handle.sendStdin(Uint8Array.of(byte));
      await setTimeout(2);
    }
    await commands.closeStdin(handle.pid);
    expect((await handle.wait()).stdout).toBe('é€🙂a\uFFFD\uFFFD');
    expect(parts.join('')).toBe(handle.stdout);
  });

  test('takes a whole input, which the command need not read', async () => {
    const { commands } = await startAgent();
    const stdin = seededBytes(1, 1_000_000);
    expect((await commands.run(['sha256sum'], { stdin })).stdout).toContain(digest(stdin));
    expect((await commands.run(['true'], { stdin })).exitCode).toBe(0);
    expect((await commands.run(['cat'], { stdin: '' })).stdout).toBe('');
  });

  test('keeps unawaited writes to stdin in order', async () => {
    const { commands } = await startAgent();
    const handle = await commands.run(['sha256sum'], { background: true, stdin: true });
    const parts = [600_000, 1, 300_000, 5].map((length) => seededBytes(length, length));
    await Promise.all([...parts.map((part) => commands.sendStdin(handle.pid, part)), handle.closeStdin()]);
    expect((await handle.wait()).stdout).toContain(digest(Buffer.concat(parts)));
    await expect(handle.sendStdin('late')).rejects.toMatchObject({ code: 'INVALID_STATE' });
  });

  test('kills the whole process group on kill, abort, close and a failing callback', async () => {
    const { commands } = await startAgent();
    for (const how of ['kill', 'abort', 'close', 'callback']) {
      const controller = new AbortController();
      const onStdout = () => how === 'callback' && Promise.reject({ code: 'MINE' });
      const options = { background: true, signal: controller.signal, onStdout };
      const handle = await commands.run('sleep 100 & echo $!; wait', options);
      await eventually(() => handle.stdout).toMatch(/\n/);
      if (how === 'kill') expect(await handle.kill()).toBe(true);
      if (how === 'abort') controller.abort();
      if (how === 'close') await handle.close();
      const code = { kill: 'COMMAND_FAILED', abort: 'ABORTED', close: 'CLOSED', callback: 'MINE' }[how];
      expect(await failure(handle.wait())).toMatchObject({ code });
      await eventually(() => isAlive(handle.pid) || isAlive(Number(handle.stdout))).toBe(false);
      expect(await handle.kill()).toBe(false);
    }
  });

  test('kills a command that was aborted while it started', async () => {
    const { commands, client } = await startAgent();
    await client.ping();
    const controller = new AbortController();
    const running = commands.run('sleep 100', { signal: controller.signal });
    controller.abort();
    await expect(running).rejects.toMatchObject({ code: 'ABORTED' });
    await eventually(() => commands.list({ includeFinished: true })).toMatchObject([{ exitCode: 137 }]);
  });

  test('ends a command at its time limit, also when nobody follows it', async () => {
    const { commands } = await startAgent();
    await expect(commands.run('sleep 100', { timeoutMs: 30 })).rejects.toMatchObject({ code: 'TIMEOUT' });
    const handle = await commands.run('sleep 100', { timeoutMs: 100, background: true });
    await handle.disconnect();
    await eventually(() => commands.list()).toEqual([]);
    await expect((await commands.connect(handle.pid)).wait()).rejects.toMatchObject({ code: 'TIMEOUT' });
  });

  test('returns although a daemon holds its output, and the daemon can go on writing', async () => {
    const { commands, work } = await startAgent();
    const wait = 'for i in $(seq 1000); do [ -e go ] && break; sleep 0.05; done';
    const { stdout } = await commands.run(
      `(${wait}; head -c 3000000 /dev/zero && touch wrote) & echo started`,
    );
    expect(stdout).toBe('started\n');
    await writeFile(join(work, 'go'), '');
    await eventually(() => readdir(work)).toContain('wrote');
  });

  test('caps what it collects', async () => {
    const { commands } = await startAgent({ maxOutputBytes: 1000 });
    await expect(commands.run(['yes'])).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
    expect(await commands.list()).toEqual([]);
    let streamed = '';
    const result = await commands.run('seq 100000', { onStdout: (text) => (streamed += text) });
    expect(streamed).toHaveLength(588_895);
    expect(result).toMatchObject({ truncated: true, stdout: streamed.slice(-1000) });
    const cut = await commands.run(['printf', '€€'], { background: true, maxOutputBytes: 5 });
    expect((await cut.wait()).stdout).toBe('€');
  });

  test('lists what runs, and serves several readers at once', async () => {
    const { commands, work } = await startAgent();
    const first = await commands.run(['cat', '-'], { background: true, stdin: true, envs: { A: '"' } });
    const { pid } = first;
    expect(await commands.list()).toEqual([
      { pid, cmd: 'cat', args: ['-'], envs: { A: '"' }, cwd: work, pty: false },
    ]);
    const second = await commands.connect(pid);
    const impatient = await commands.connect(pid, { timeoutMs: 1 });
    await expect(impatient.wait()).rejects.toMatchObject({ code: 'TIMEOUT' });
    const text = 'both'.repeat(1_000_000);
    await Promise.all([first.sendStdin(text), first.closeStdin()]);
    for (const handle of [first, second]) expect(digest((await handle.wait()).stdout)).toBe(digest(text));
    expect(await commands.list()).toEqual([]);
  });
});

describe('commands.spawn', () => {
  test('pipes bytes through unchanged', async () => {
    const { commands } = await startAgent();
    const bytes = seededBytes(2, 6_000_000);
    const child = await commands.spawn('tee /dev/stderr; exit 7');
    const [stdout, stderr] = await Promise.all([
      buffer(child.stdout),
      buffer(child.stderr),
      pipeline(Readable.from([bytes.subarray(0, 10), bytes.subarray(10)]), child.stdin),
    ]);
    expect([digest(stdout), digest(stderr)]).toEqual([digest(bytes), digest(bytes)]);
    expect(await child.wait()).toEqual({ exitCode: 7 });
  });

  test('holds the command back while its output is unread', async () => {
    const { commands } = await startAgent({ unreadGraceMs: 0 });
    const child = await commands.spawn(['head', '-c', '20000000', '/dev/zero']);
    const written = () => Number(/wchar: (\d+)/.exec(readFileSync(`/proc/${child.pid}/io`, 'utf8'))[1]);
    await eventually(written).toBeGreaterThan(2 ** 20);
    await setTimeout(100);
    expect(written()).toBeLessThan(2 * 2 ** 20);
    expect((await buffer(child.stdout)).length).toBe(20_000_000);
  });

  test('finishes when its output is destroyed, or its input is not read', async () => {
    const { commands } = await startAgent();
    const child = await commands.spawn(['head', '-c', '5000000', '/dev/zero']);
    child.stdout.destroy();
    child.stdin.write(Buffer.alloc(1_000_000));
    expect(await child.wait()).toEqual({ exitCode: 0 });
    await eventually(() => child.stdin.destroyed).toBe(true);
  });
});

describe('pty', () => {
  test('runs a shell that can be resized, interrupted, reconnected and left', async () => {
    const { pty, commands, work } = await startAgent();
    let screen = '';
    const onData = (bytes) => (screen += Buffer.from(bytes));
    const first = await pty.create({ cols: 91, rows: 17, onData, envs: { HOME: work } });
    const { pid } = first;
    await pty.sendInput(pid, Buffer.from('echo $TERM $(stty size)\n'));
    await eventually(() => screen).toContain('xterm-256color 17 91');
    await first.disconnect();
    await pty.resize(pid, { cols: 50, rows: 10 });
    await pty.sendInput(pid, `sh -c 'stty size; exec sleep 100'\n`);
    const second = await pty.connect(pid, { onData });
    await eventually(() => screen).toContain('10 50');
    expect(screen.split('17 91')).toHaveLength(2);
    expect(await commands.list()).toMatchObject([{ pid, pty: true }]);
    await pty.sendInput(pid, '\x03');
    await pty.sendInput(pid, 'exit 5\n');
    await expect(second.wait()).rejects.toMatchObject({ exitCode: 5 });
  });

  test('gives all the output of a command, and kills', async () => {
    const { pty } = await startAgent();
    let screen = '';
    const options = { cols: 80, rows: 24, onData: (bytes) => (screen += Buffer.from(bytes)) };
    await (await pty.create({ ...options, cmd: ['seq', '20000'] })).wait();
    expect(screen).toBe(Array.from({ length: 20_000 }, (_, index) => `${index + 1}\r\n`).join(''));
    const idle = await pty.create({ ...options, cmd: ['cat'] });
    expect(await pty.kill(idle.pid)).toBe(true);
    await expect(idle.wait()).rejects.toMatchObject({ signal: 'SIGKILL' });
    await expect(pty.resize(idle.pid, { cols: 1, rows: 1 })).rejects.toMatchObject({ code: 'INVALID_STATE' });
  });
});
