import { isIPv4 } from 'node:net';
import packets, { type Answer, type OptAnswer } from 'dns-packet';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { addressesIn, answerFor, type Query, readQuery, writeQuery } from '#lib/network/dns-messages.js';

const opt = {
  type: 'OPT',
  name: '.',
  udpPayloadSize: 4001,
  flags: 0xffff,
  options: [{ code: 12, length: 9 }],
};
const message = packets.encode({
  id: 7,
  questions: [{ name: 'A.test', type: 'A' }],
  additionals: [opt as unknown as OptAnswer],
});
const query = readQuery(message) as Query;
const response = (...answers: Answer[]) =>
  packets.encode({ type: 'response', id: 9, questions: [{ name: 'a.test', type: 'A' }], answers });
const alias = (name: string, data: string): Answer => ({ type: 'CNAME', name, data });
const address = (name: string, data: string): Answer => ({ type: 'A', name, data });

/** The message with some bytes changed, and perhaps cut short. */
const damaged = (original: Buffer) =>
  fc
    .tuple(
      fc.array(fc.tuple(fc.nat(original.length - 1), fc.nat(255)), { maxLength: 4 }),
      fc.nat(original.length * 4),
    )
    .map(([changes, length]) => {
      const copy = Buffer.from(original);
      for (const [at, byte] of changes) copy[at] = byte;
      return copy.subarray(0, length);
    });

test('of EDNS only a standard size and the wish for signatures go on', () => {
  const { additionals } = packets.decode(writeQuery(query));
  expect(additionals).toMatchObject([{ udpPayloadSize: 1232, flags: packets.DNSSEC_OK, options: [] }]);
});

test.each([
  ['a dot within a label', '000000000001000000000000' + '03612e62' + '0474657374' + '0000010001'],
  ['a pointer', '016100000001000000000000' + 'c000' + '00010001'],
  ['the class CH', '000000000001000000000000' + '016100' + '00010003'],
  ['an update', '000028000001000000000000' + '016100' + '00010001'],
  ['a response', '000080000001000000000000' + '016100' + '00010001'],
])('%s is not a query', (_, hex) => expect(readQuery(Buffer.from(hex, 'hex'))).toBeUndefined());

test('only addresses on the chain of aliases count, in any order, and a circle ends', () => {
  const answer = response(
    address('C.test', '203.0.113.1'),
    address('other.test', '203.0.113.2'),
    alias('b.test', 'c.TEST'),
    alias('a.test', 'b.test'),
    alias('c.test', 'a.test'),
  );
  expect(addressesIn(answer, query)).toEqual(['203.0.113.1']);
});

test("an answer gets the guest's id and cases back, unless it is for another query", () => {
  const sent = (id: number, name: string) => packets.encode({ id, questions: [{ name, type: 'A' }] });
  const reply = answerFor(query, sent(9, 'a.test'), response()) as Buffer;
  expect(packets.decode(reply)).toMatchObject({ id: 7, questions: [{ name: 'A.test' }] });
  expect(answerFor(query, sent(8, 'a.test'), response())).toBeUndefined();
  expect(answerFor(query, sent(9, 'b.test'), response())).toBeUndefined();
});

test('a damaged query is refused, or goes on as the name that was judged', () => {
  let read = 0;
  const property = fc.property(damaged(message), (bytes) => {
    const judged = readQuery(bytes);
    if (!judged) return;
    read++;
    const sent = writeQuery(judged);
    expect(sent).toHaveLength(12 + judged.question.length + (judged.edns ? 11 : 0));
    expect(readQuery(sent)).toMatchObject({ name: judged.name, type: judged.type, edns: judged.edns });
  });
  fc.assert(property, { seed: 1, numRuns: 3000 });
  expect(read).toBeGreaterThan(300);
});

test('a damaged answer gives nothing but IPv4 addresses', () => {
  const sent = packets.encode({ id: 9, questions: [{ name: 'a.test', type: 'A' }] });
  const whole = response(alias('a.test', 'b.test'), address('b.test', '203.0.113.1'));
  let found = 0;
  const property = fc.property(damaged(whole), (bytes) => {
    const answer = answerFor(query, sent, bytes);
    const addresses = answer ? addressesIn(answer, query) : [];
    found += addresses.length;
    return addresses.every(isIPv4);
  });
  fc.assert(property, { seed: 1, numRuns: 3000 });
  expect(found).toBeGreaterThan(300);
});
