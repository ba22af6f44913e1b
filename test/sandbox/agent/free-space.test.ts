import { expect, test } from 'vitest';
import { listFreeSpace } from '#lib/sandbox/agent/free-space.js';
import { clientFor, fakeGuest, startAgent } from './setup.js';

const bodyOf = (...numbers) => Buffer.from(BigUint64Array.from(numbers, BigInt).buffer);

async function listOf({ session }) {
  const all = [];
  for await (const ranges of listFreeSpace(session, new AbortController().signal)) all.push(...ranges);
  return all;
}

async function answering(...replies) {
  const answer = (op) => (op === 'freeSpace' ? replies.shift() : [{}]);
  return (await fakeGuest(answer, {}, () => [{ capabilities: ['ping', 'freeSpace'] }])).client;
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

test.each([
  ['is cut short', [{}, bodyOf(0)]],
  ['overlaps', [{}, bodyOf(0, 10, 9, 1)]],
  ['passes the largest disk', [{}, bodyOf(0, 2 ** 63)]],
  ['makes no progress', [{ next: 0 }]],
  ['goes back', [{ next: 5 }, bodyOf(0, 10)]],
])('a list that %s gets GUEST_PROTOCOL', async (_, reply) => {
  await expect(listOf(await answering(reply))).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
});
