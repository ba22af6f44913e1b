// The client against a guest that the test plays. test/contract has it against the real one.
import { getEventListeners } from 'node:events';
import { Duplex } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { Probe } from 'vmfork/testing';

/** `answer` gets each request's tag, and gives the chunks to print. */
function playGuest(answer = (_tag: string): string[] => [], options = {}) {
  const requests: string[] = [];
  const console = new Duplex({
    read() {},
    write(chunk, _encoding, done) {
      requests.push(String(chunk));
      for (const text of answer(String(chunk).slice(1, 4))) this.push(text);
      done();
    },
  });
  const reply = (index, text = '') => console.push(`=${requests[index].slice(1, 4)}${text}\n`);
  return { console, requests, reply, probe: new Probe({ console }, options) };
}

describe('wrong arguments', () => {
  test('are refused by the constructor', () => {
    const { console } = playGuest();
    expect(() => new Probe(undefined)).toThrow(TypeError);
    expect(() => new Probe({ console: {} })).toThrow(/console is a Duplex/);
    expect(() => new Probe({ console }, { timeoutMs: 0 })).toThrow(RangeError);
    expect(() => new Probe({ console }, { timeout: 1 })).toThrow(/no option 'timeout'/);
  });

  test.for([
    ['fill', [], TypeError, /options must be an object/],
    ['fill', [{ mib: 1 }], TypeError, /seed must be/],
    ['fill', [{ seed: 2 ** 32 }], RangeError, /seed must be/],
    ['fill', [{ seed: 1, mib: 1, length: 8 }], TypeError, /not both/],
    ['fill', [{ seed: 1, offset: 4 }], RangeError, /multiple of 8/],
    ['fill', [{ seed: 1, stride: 0 }], RangeError, /stride/],
    ['checksum', [{ mb: 1 }], TypeError, /no option 'mb'/],
    ['checksum', [{ mib: 0.5 }], RangeError, /mib must be/],
    ['read', [0, 257], RangeError, /length must be/],
    ['read', [-1, 1], RangeError, /offset must be/],
    ['touch', [{ order: 'up' }], RangeError, /'sequential', 'random'/],
    ['touch', [{ write: 1 }], TypeError, /true or false/],
    ['startWriter', [{ mib: 0 }], RangeError, /at least one page/],
    ['startWriter', [{ disk: true }], TypeError, /disk must be/],
    ['discard', [{ length: 8 }], RangeError, /multiple of 4096/],
    ['writeDisk', [{ seed: 1, disk: 4 }], RangeError, /disk must be/],
    ['readDisk', [{ offset: 512 }], RangeError, /multiple of 4096/],
    ['checksumDisk', [null], TypeError, /options must be an object/],
    ['flood', ['1'], TypeError, /bytes must be/],
    ['ping', [{ signal: true }], TypeError, /AbortSignal/],
  ] as const)('never reach the guest: %s %j', async ([method, args, type, message]) => {
    const { probe, requests } = playGuest();
    const error = await probe[method](...args).catch((thrown) => thrown);
    expect(error).toBeInstanceOf(type);
    expect(error.message).toMatch(message);
    expect(requests).toEqual([]);
  });
});

describe('a reply', () => {
  test('is found among other text, and in pieces', async () => {
    const { probe } = playGuest((tag) => ['noise\n==', '=???1 1\n', ...`=${tag}10 2\n`, 'more']);
    expect(await probe.info()).toEqual({ arenaBytes: 36, vcpus: 2 });
  });

  test('is found after more text than a string can hold', async () => {
    const { probe, console, reply } = playGuest();
    const info = probe.info();
    await nextTurn();
    const dots = Buffer.alloc(2 ** 20, '.');
    for (let count = 0; count < 513; count++) console.push(dots);
    reply(0, '1 1');
    expect(await info).toEqual({ arenaBytes: 1, vcpus: 1 });
  });

  test.for(['', '1', '1 2 3', '1 -2', '1 X', '1 zz', 'zzzzzzzzzzzz 1', '!9 0', '!', '1'.repeat(5000)])(
    'that is nonsense is an error, and the next call works (%#)',
    async (nonsense) => {
      const answers = [nonsense, '1 1'];
      const { probe } = playGuest((tag) => [`=${tag}${answers.shift()}\n`]);
      const error = await probe.info().catch((thrown) => thrown);
      expect(error).toMatchObject({ code: 'GUEST_PROTOCOL' });
      expect(error.reply.length).toBeLessThanOrEqual(600);
      expect(await probe.info()).toEqual({ arenaBytes: 1, vcpus: 1 });
    },
  );

  test('that never ends is an error', async () => {
    const { probe } = playGuest((tag) => [`=${tag}`, ...new Array(20).fill('1 '.repeat(50))]);
    await expect(probe.ping()).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
  });
});

describe('waiting', () => {
  test('sends one command at a time, in order', async () => {
    const { probe, requests, reply } = playGuest();
    const results = Promise.all([probe.stopWriter(), probe.stall()]);
    await nextTurn();
    expect(requests).toHaveLength(1);
    reply(0, '7');
    await nextTurn();
    reply(1, (2500).toString(36));
    expect(await results).toEqual([7, 2.5]);
  });

  test('times out, and leaves no listener behind', async () => {
    const { probe, console } = playGuest(undefined, { timeoutMs: 5 });
    const { signal } = new AbortController();
    await expect(probe.ping({ signal })).rejects.toMatchObject({ code: 'TIMEOUT', timeoutMs: 5 });
    await nextTurn();
    expect([console.listenerCount('data'), getEventListeners(signal, 'abort').length]).toEqual([0, 0]);
  });

  test('ends on a signal, and the late reply is not taken for the next one', async () => {
    const { probe, requests, reply } = playGuest();
    const controller = new AbortController();
    const { signal } = controller;
    const outcomes = Promise.allSettled([probe.stopWriter({ signal }), probe.ping({ signal })]);
    await nextTurn();
    controller.abort();
    expect(await outcomes).toMatchObject([{ reason: { code: 'ABORTED' } }, { reason: { code: 'ABORTED' } }]);
    const next = probe.stopWriter();
    await nextTurn();
    expect(requests).toHaveLength(2);
    reply(0, '1');
    reply(1, '2');
    expect(await next).toBe(2);
  });

  test.for([
    ['ends', (console) => console.push(null)],
    ['fails', (console) => console.destroy(new Error('broken'))],
  ] as const)('ends when the console %s, for later calls too', async ([, end]) => {
    const { probe, console } = playGuest();
    const ping = probe.ping();
    await nextTurn();
    end(console);
    await expect(ping).rejects.toMatchObject({ code: 'FIRECRACKER_EXITED' });
    await expect(probe.ping()).rejects.toMatchObject({ code: 'FIRECRACKER_EXITED' });
  });

  test('ends when the VM exits', async () => {
    const probe = new Probe({ console: playGuest().console, exited: nextTurn() });
    await expect(probe.ping()).rejects.toMatchObject({ code: 'FIRECRACKER_EXITED' });
  });
});
