import { expect, test } from 'vitest';
import { listFreeMemory, listFreeSpace } from '#lib/sandbox/agent/free-space.js';
import { clientFor, fakeGuest, startAgent } from './setup.js';

const bodyOf = (...numbers) => Buffer.from(BigUint64Array.from(numbers, BigInt).buffer);

async function listOf({ session }, list = listFreeSpace) {
  const all = [];
  for await (const ranges of list(session, new AbortController().signal, 8 * 2 ** 30)) all.push(...ranges);
  return all;
}

async function answering(...replies) {
  const answer = (op) => (op.startsWith('free') ? replies.shift() : [{}]);
  return (await fakeGuest(answer, {}, () => [{ capabilities: ['ping', 'freeSpace', 'freeMemory'] }])).client;
}

test('an agent without a disk lists nothing', async () => {
  expect(await listOf(clientFor((await startAgent()).socket).client)).toEqual([]);
});

test('a long list comes in pieces', async () => {
  const client = await answering([{ next: 100 }, bodyOf(0, 10, 20, 5)], [{}, bodyOf(100, 1)]);
  expect(await listOf(client)).toEqual([
    { offset: 0, length: 10 },
    { offset: 20, length: 5 },
    { offset: 100, length: 1 },
  ]);
});

test('free memory is moved over the gap below 4 GiB, and nothing is taken from the gap', async () => {
  const gib = 2 ** 30;
  const client = await answering([{}, bodyOf(3 * gib - 10, gib + 30, 5 * gib, 7, 300 * gib, 1)]);
  expect(await listOf(client, listFreeMemory)).toEqual([
    { offset: 3 * gib - 10, length: 10 },
    { offset: 3 * gib, length: 20 },
    { offset: 4 * gib, length: 7 },
  ]);
});

test.each([
  ['is cut short', [{}, bodyOf(0)]],
  ['overlaps', [{}, bodyOf(0, 10, 9, 1)]],
  ['passes the largest disk', [{}, bodyOf(0, 2 ** 63)]],
  ['makes no progress', [{ next: 0 }]],
  ['goes back', [{ next: 5 }, bodyOf(0, 10)]],
])('a list that %s gets GUEST_PROTOCOL', async (_, reply) => {
  await expect(listOf(await answering(reply))).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
});
