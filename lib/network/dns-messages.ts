import { randomInt } from 'node:crypto';
import { isIPv4 } from 'node:net';
import packets, { type Answer, type OptAnswer, type Packet, type Question } from 'dns-packet';

/** All that is kept of a guest's message. */
export interface Query {
  id: number;
  /** In lower case, without a final dot. */
  name: string;
  type: Question['type'];
  /** As the guest wrote it, since some resolvers expect their own mix of cases back. */
  question: Buffer;
  edns: { isLarge: boolean; wantsSignatures: boolean } | undefined;
}

export const responseCodes = { formatError: 1, serverFailure: 2, noSuchName: 3 } as const;

const headerBytes = 12;
const responseFlag = 0x8000;
const opcodeMask = 0x7800;
/** The root name and the type OPT. */
const optStart = Buffer.from([0, 0, 41]);
const optBytes = 11;
const largeUdpBytes = 1232;
const maxDecodedBytes = 4096;
const maxRecords = 128;

/** Gives nothing unless the message is a plain query with one question of class IN. */
export function readQuery(message: Buffer): Query | undefined {
  if (!expectsReply(message) || message.readUInt16BE(2) & opcodeMask || message.readUInt16BE(4) !== 1) return;
  const asked = decodeStart(message, 0)?.questions?.[0];
  if (asked?.class !== 'IN') return;
  // Decoding hides a dot within a label, a pointer and bad UTF-8, so the name must encode as it came.
  const question = packets.encode({ questions: [asked] }).subarray(headerBytes);
  const end = headerBytes + question.length;
  if (!question.equals(message.subarray(headerBytes, end))) return;

  const opt = message.subarray(end, end + optBytes);
  const hasEdns = opt.length === optBytes && optStart.equals(opt.subarray(0, optStart.length));
  const edns = hasEdns
    ? {
        isLarge: opt.readUInt16BE(3) >= largeUdpBytes,
        wantsSignatures: (opt.readUInt16BE(7) & packets.DNSSEC_OK) !== 0,
      }
    : undefined;
  return { id: message.readUInt16BE(0), name: lowerCase(asked.name), type: asked.type, question, edns };
}

export function expectsReply(message: Buffer): boolean {
  return message.length >= headerBytes && !(message.readUInt16BE(2) & responseFlag);
}

/** The query for a server. It is written afresh, so the guest's id, flags, cases and extras carry nothing out. */
export function writeQuery({ name, type, edns }: Query): Buffer {
  const opt = edns && {
    type: 'OPT',
    name: '.',
    udpPayloadSize: edns.isLarge ? largeUdpBytes : 512,
    flags: edns.wantsSignatures ? packets.DNSSEC_OK : 0,
  };
  return packets.encode({
    id: randomInt(2 ** 16),
    flags: packets.RECURSION_DESIRED,
    questions: [{ name, type }],
    additionals: opt ? [opt as OptAnswer] : [],
  });
}

/** A server's answer to `sent` as the guest expects it, or nothing if it answers something else. */
export function answerFor(query: Query, sent: Buffer, answer: Buffer): Buffer | undefined {
  const end = headerBytes + query.question.length;
  if (answer.length < end || expectsReply(answer) || answer.readUInt16BE(0) !== sent.readUInt16BE(0)) return;
  const questionOf = (message: Buffer): string => lowerCase(message.toString('latin1', headerBytes, end));
  if (answer.readUInt16BE(4) !== 1 || questionOf(answer) !== questionOf(sent)) return;
  const reply = Buffer.from(answer);
  reply.writeUInt16BE(query.id);
  query.question.copy(reply, headerBytes);
  return reply;
}

/** An answer of our own to a message that `expectsReply`. */
export function failureFor(message: Buffer, code: number, query?: Query): Buffer {
  const flags = packets.RECURSION_DESIRED | packets.RECURSION_AVAILABLE | code;
  const header = packets.encode({ type: 'response', id: message.readUInt16BE(0), flags });
  if (!query) return header;
  header.writeUInt16BE(1, 4);
  return Buffer.concat([header, query.question]);
}

/** The IPv4 addresses at the end of the name's chain of aliases. Records for other names are ignored. */
export function addressesIn(answer: Buffer, { name, type }: Query): string[] {
  if (type !== 'A') return [];
  const records = decodeStart(answer, Math.min(answer.readUInt16BE(6), maxRecords))?.answers ?? [];
  const isAbout = (owner: string, record: Answer): boolean => lowerCase(record.name) === owner;
  const addresses: string[] = [];
  // The loop also visits what it adds, and each name once, so a circle of aliases ends.
  const chain = new Set([name]);
  for (const owner of chain) {
    for (const record of records.filter((record) => isAbout(owner, record))) {
      if (record.type === 'CNAME') chain.add(lowerCase(record.data));
      if (record.type === 'A' && record.class === 'IN' && isIPv4(record.data)) addresses.push(record.data);
    }
  }
  return addresses;
}

/** Decodes the question and the first answers only, since some kinds of record cost far more than their size. */
function decodeStart(message: Buffer, answers: number): Packet | undefined {
  const start = Buffer.from(message.subarray(0, maxDecodedBytes));
  start.writeUInt16BE(answers, 6);
  start.writeUInt32BE(0, 8);
  try {
    return packets.decode(start);
  } catch {
    return undefined;
  }
}

/** Of ASCII only, as in DNS. toLowerCase would turn the Kelvin sign into a 'k'. */
function lowerCase(name: string): string {
  return name.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());
}
