import { once } from 'node:events';
import { connect } from 'node:net';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { encodeFrame } from '#lib/sandbox/agent/frames.js';
import { clientFor, failure, fakeGuest, headerReader, startAgent } from './setup.js';

const fullBody = Buffer.alloc(256 * 1024, 'x');
const started = { pid: 7, command: 1, stdout: 0, stderr: 0, dropped: 0 };
const lengths = (header, body) => Buffer.from(new Uint32Array([header, body]).buffer).swap32();
const rawFrame = (header) => Buffer.concat([lengths(Buffer.byteLength(header), 0), Buffer.from(header)]);

describe('a hostile guest', () => {
  test.each([
    ['a huge header', lengths(2 ** 32 - 1, 0)],
    ['a huge body', lengths(2, 2 ** 31)],
    ['endless zeros', Buffer.alloc(100_000)],
    ['text', rawFrame('hello')],
    ['null', rawFrame('null')],
    ['deep nesting', rawFrame('['.repeat(60_000) + ']'.repeat(60_000))],
    ['no id', encodeFrame({})],
    ['an unknown id', encodeFrame({ id: 99 })],
    ['a second greeting', encodeFrame({ id: 0 })],
    ["an error of the host's", encodeFrame({ id: 1, error: 'PARENT_LOST', errno: 0, message: '' })],
  ])('that sends %s gets GUEST_PROTOCOL', async (_, bytes) => {
    const { client } = await fakeGuest((_, socket) => void socket.write(bytes));
    await expect(client.ping()).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
  });

  test.each([
    ['stays silent', () => {}],
    ['hangs up', (_, socket) => void socket.destroy()],
    ['stops within a frame', (_, socket) => void socket.pause().write(lengths(1000, 1000))],
  ])('that %s gets TIMEOUT', async (_, misbehave) => {
    let requests = 0;
    const count = (...args) => {
      requests++;
      return misbehave(...args);
    };
    const { client } = await fakeGuest(count, { requestTimeoutMs: 200 });
    await expect(client.ping()).rejects.toMatchObject({ code: 'TIMEOUT' });
    expect(requests).toBeLessThan(100);
  });

  test('that goes silent ends even a command without a time limit', async () => {
    const { commands } = await fakeGuest((op) => op === 'start' && [started], { requestTimeoutMs: 200 });
    const handle = await commands.run('x', { timeoutMs: 0, requestTimeoutMs: 60_000, background: true });
    await expect(handle.wait()).rejects.toMatchObject({ code: 'TIMEOUT' });
  });

  test('that answers only pings cannot outlast a time limit', async () => {
    const { commands } = await fakeGuest((op) => op !== 'output' && [started]);
    await expect(commands.run('x', { timeoutMs: 50 })).rejects.toMatchObject({ code: 'TIMEOUT' });
  });

  test('that floods is cut off at the limits', async () => {
    const flood = (op) => (op === 'start' ? [started] : [{}, fullBody]);
    const { commands, files } = await fakeGuest(flood, { maxOutputBytes: 2 ** 20, maxReadBytes: 2 ** 20 });
    for (const attempt of [() => commands.run('x'), () => files.read('x'), () => files.list('x')]) {
      await expect(attempt()).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
    }
    let streamed = 0;
    const onStdout = (text) => {
      streamed += text.length;
      if (streamed > 2 ** 23) throw new Error('enough');
    };
    const handle = await commands.run('x', { background: true, onStdout });
    await expect(handle.wait()).rejects.toThrow('enough');
    expect(handle.stdout.length).toBe(2 ** 20);
  });

  test('that trickles, or makes no progress, gets GUEST_PROTOCOL', async () => {
    const empty = await fakeGuest(() => [started]);
    const trickling = await fakeGuest(() => [{}, Buffer.from('x')]);
    for (const attempt of [
      () => empty.commands.run('x'),
      () => empty.files.read('x', { format: 'stream' }),
      async () => (await empty.client.connectPort(1)).toArray(),
      () => trickling.files.read('x'),
    ]) {
      await expect(attempt()).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
    }
  });

  test('cannot plant climbing paths or escape sequences', async () => {
    const { files } = await fakeGuest((op) => [
      op === 'create'
        ? { path: '/a/../..', end: true }
        : { error: 'NOT_FOUND', errno: 0, message: '\x1b[2J' },
    ]);
    await expect(files.write('x', '')).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
    expect((await failure(files.getInfo('x'))).message).toBe('In the guest, \uFFFD[2J');
  });
});

test('a connection that dies without closing is replaced', async () => {
  let dead: unknown;
  const answer = (_, socket) => {
    dead ??= socket;
    return socket !== dead && [{}];
  };
  const { client } = await fakeGuest(answer, { requestTimeoutMs: 200 });
  await expect(client.ping({ requestTimeoutMs: 60_000 })).resolves.toBeUndefined();
});

describe('fuzzing', () => {
  const edits = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { maxLength: 3 });
  const damage = (bytes, changes) => {
    for (const [at, value] of changes) bytes[at % bytes.length] = value;
    return bytes;
  };

  test("the host's parser gives the same frames however they are split, or GUEST_PROTOCOL", () => {
    const frames = fc.array(fc.tuple(fc.string({ unit: 'grapheme' }), fc.uint8Array()), { minLength: 1 });
    const parse = (bytes, step) => {
      const reader = headerReader();
      const parsed = [];
      for (let at = 0; at < bytes.length; at += step) {
        for (const reply of reader(bytes.subarray(at, at + step))) {
          parsed.push([reply.text('text'), new Uint8Array(reply.body)]);
        }
      }
      return parsed;
    };
    const property = fc.property(frames, fc.integer({ min: 1, max: 99 }), edits, (sent, step, changes) => {
      const bytes = Buffer.concat(sent.map(([text, body]) => encodeFrame({ text }, body)));
      expect(parse(bytes, step)).toEqual(sent);
      try {
        parse(damage(bytes, changes), step);
      } catch (error) {
        expect(error.code).toBe('GUEST_PROTOCOL');
      }
    });
    fc.assert(property, { seed: 1, numRuns: 300 });
  });

  test("the agent's parser survives damaged frames and odd fields", async () => {
    const { socket, client, commands } = await startAgent();
    const { pid } = await commands.spawn(['cat']);
    client.interrupt();
    // None of these can touch a file or start a program, whatever their fields become.
    const op = fc.constantFrom(
      'ping',
      'attach',
      'output',
      'detach',
      'resize',
      'read',
      'close',
      'listCommands',
    );
    const value = fc.oneof(fc.nat(2), fc.nat(2), fc.constant(pid), fc.maxSafeInteger(), fc.jsonValue());
    const names = ['pid', 'reader', 'handle', 'stream', 'from', 'ack', 'stdout', 'stderr', 'rows', 'cols'];
    const fields = Object.fromEntries(names.map((name) => [name, value]));
    const request = fc.record({ ...fields, op, id: fc.nat(9), done: fc.array(fc.nat(9)) });
    let replies = 0;
    const property = fc.asyncProperty(fc.array(request), fc.array(fc.nat(3)), edits, async (...sample) => {
      const [requests, positions, changes] = sample;
      const hello = { version: 1, session: `${replies}`, graceMs: 0, retentionMs: 1000, positions };
      const frames = [hello, { op: 'attach', id: 10, pid, reader: 1 }, ...requests];
      const reader = headerReader();
      const connection = connect(socket).on('error', () => {});
      connection.on('data', (chunk) => (replies += [...reader(chunk)].length));
      connection.end(damage(Buffer.concat(frames.map((frame) => encodeFrame(frame))), changes));
      await once(connection, 'close').catch(() => {});
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
    expect(replies).toBeGreaterThan(300);
    expect((await clientFor(socket).commands.run('echo alive')).stdout).toBe('alive\n');
  });
});
