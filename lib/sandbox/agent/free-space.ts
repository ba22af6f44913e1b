import type { ByteRange } from '../../memory/index.js';
import { protocolError } from './protocol.js';
import type { Session } from './session.js';

const rangeBytes = 16;
const maxBytes = 2 ** 42;
const gib = 2 ** 30;
/** Where guest memory lies, from Firecracker 1.13. Its memory file has these regions end to end. */
const regions = [
  { start: 0, end: 3 * gib, offset: 0 },
  { start: 4 * gib, end: 256 * gib, offset: 3 * gib },
] as const;

/** The parts of the guest's disk that hold nothing, in ascending order. */
export function listFreeSpace(session: Session, signal: AbortSignal): AsyncGenerator<ByteRange[]> {
  return list('freeSpace', {}, session, signal);
}

/** The same for its memory, by position in the memory file. */
export async function* listFreeMemory(
  session: Session,
  signal: AbortSignal,
  memoryBytes: number,
): AsyncGenerator<ByteRange[]> {
  const last = regions.findLast(({ offset }) => offset < memoryBytes) ?? regions[0];
  const limit = { end: last.start + memoryBytes - last.offset };
  for await (const ranges of list('freeMemory', limit, session, signal)) {
    yield regions.flatMap(({ start, end, offset }) =>
      ranges.flatMap((range) => {
        const [from, to] = [Math.max(start, range.offset), Math.min(end, range.offset + range.length)];
        return from < to ? [{ offset: offset + from - start, length: to - from }] : [];
      }),
    );
  }
}

async function* list(
  op: 'freeSpace' | 'freeMemory',
  fields: { end?: number },
  session: Session,
  signal: AbortSignal,
): AsyncGenerator<ByteRange[]> {
  for (let end = 0; ; ) {
    const reply = await session.request(op, { ...fields, offset: end }, { signal });
    const { body } = reply;
    if (body.length % rangeBytes !== 0) throw protocolError('a list of free space is cut short');
    const [start, ranges]: [number, ByteRange[]] = [end, []];
    for (let at = 0; at < body.length; at += rangeBytes) {
      const [offset, length] = [Number(body.readBigUInt64LE(at)), Number(body.readBigUInt64LE(at + 8))];
      if (offset < end || offset + length > maxBytes)
        throw protocolError('a list of free space is out of order');
      ranges.push({ offset, length });
      end = offset + length;
    }
    yield ranges;
    if (!reply.has('next')) return;
    end = reply.integer('next', Math.max(end, start + 1), maxBytes);
  }
}
