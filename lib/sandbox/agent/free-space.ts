import type { ByteRange } from '../../memory/index.js';
import { protocolError } from './protocol.js';
import type { Session } from './session.js';

const rangeBytes = 16;
const maxDiskBytes = 2 ** 42;

/** The parts of the guest's disk that hold nothing, in ascending order. */
export async function* listFreeSpace(session: Session, signal: AbortSignal): AsyncGenerator<ByteRange[]> {
  for (let end = 0; ; ) {
    const reply = await session.request('freeSpace', { offset: end }, { signal });
    const { body } = reply;
    if (body.length % rangeBytes !== 0) throw protocolError('a list of free space is cut short');
    const [start, ranges]: [number, ByteRange[]] = [end, []];
    for (let at = 0; at < body.length; at += rangeBytes) {
      const [offset, length] = [Number(body.readBigUInt64LE(at)), Number(body.readBigUInt64LE(at + 8))];
      if (offset < end || offset + length > maxDiskBytes)
        throw protocolError('a list of free space is out of order');
      ranges.push({ offset, length });
      end = offset + length;
    }
    yield ranges;
    if (!reply.has('next')) return;
    end = reply.integer('next', Math.max(end, start + 1), maxDiskBytes);
  }
}
