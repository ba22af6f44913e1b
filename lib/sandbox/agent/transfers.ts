import { setImmediate } from 'node:timers/promises';
import { reporting } from '../../base/diagnostics.js';
import { VmforkError } from '../../base/errors.js';
import { abortable, ended } from '../../base/waiting.js';
import { noBytes } from './frames.js';
import { bodiesOf, maxBodyBytes, protocolError, Reply } from './protocol.js';
import type { SendOptions, Session } from './session.js';
import type { RequestOptions } from './settings.js';

const maxListBytes = 32 * 2 ** 20;
const maxLineBytes = 4 * 2 ** 20;

/** Opens something with `op`, and reads it a body at a time. The last reply has the flag `end`. */
export async function* download(
  session: Session,
  op: string,
  fields: object,
  options: SendOptions,
): AsyncGenerator<Reply, void> {
  const handle = session.newNumber();
  const bulk = { bulk: true, ...options };
  let isOpen = true;
  try {
    let reply = await session.request(op, { ...fields, handle }, bulk);
    while (!reply.flag('end')) {
      if (reply.body.length === 0) throw protocolError('it sent an empty part of a file');
      yield reply;
      reply = await session.request('read', { handle }, bulk);
    }
    isOpen = false;
    yield reply;
  } finally {
    if (isOpen) void session.notify('close', { handle });
  }
}

/** The result owns its whole ArrayBuffer. */
export async function collect(
  replies: AsyncIterable<Reply>,
  maxBytes: number,
  describeExcess: string,
): Promise<Uint8Array<ArrayBuffer>> {
  const parts: Buffer[] = [];
  let length = 0;
  for await (const reply of replies) {
    // A trickle would take for ever to reach the limit.
    if (reply.body.length < maxBodyBytes && !reply.flag('end')) throw protocolError('it sent a short part');
    length += reply.body.length;
    if (length > maxBytes) throw new VmforkError('RESOURCE_LIMIT', describeExcess, { maxBytes });
    parts.push(reply.body);
  }
  const whole = new Uint8Array(length);
  for (const [index, part] of parts.entries()) {
    whole.set(part, index * maxBodyBytes);
    if (index % 16 === 15) await setImmediate();
  }
  return whole;
}

/** Fetches a list that the guest writes as lines of JSON. */
export async function downloadList<Item>(
  session: Session,
  op: string,
  fields: object,
  options: RequestOptions,
  toItem: (line: Reply) => Item,
): Promise<Item[]> {
  const replies = download(session, op, { ...fields, maxBytes: maxListBytes }, options);
  const excess = `The list takes more than ${maxListBytes} bytes. List less at a time.`;
  const body = Buffer.from((await collect(replies, maxListBytes, excess)).buffer);
  const items: Item[] = [];
  for await (const line of linesOf([{ body }])) items.push(toItem(line));
  return items;
}

/** Gives each line of JSON as it arrives. */
export async function* linesOf(
  parts: AsyncIterable<{ body: Buffer }> | Iterable<{ body: Buffer }>,
): AsyncGenerator<Reply, void> {
  const endless = (): Error => protocolError('a line of a list does not end');
  let rest: Buffer = noBytes;
  let count = 0;
  for await (const { body } of parts) {
    rest = rest.length === 0 ? body : Buffer.concat([rest, body]);
    for (let end = rest.indexOf('\n'); end >= 0; end = rest.indexOf('\n')) {
      if (end > maxLineBytes) throw endless();
      yield new Reply({ header: rest.subarray(0, end) });
      rest = rest.subarray(end + 1);
      if (++count % 500 === 0) await setImmediate();
    }
    if (rest.length > maxLineBytes) throw endless();
  }
  if (rest.length > 0) throw endless();
}

/** Writes a file in full bodies, and returns the last reply. A small file takes one request. */
export async function upload(
  session: Session,
  fields: object,
  source: AsyncIterable<Uint8Array>,
  options: SendOptions,
): Promise<Reply> {
  const handle = session.newNumber();
  const chunks = source[Symbol.asyncIterator]();
  let isOpen = false;
  let batch: Buffer = noBytes;
  let filled = 0;

  const flush = (end: boolean): Promise<Reply> => {
    const [op, opening] = isOpen ? ['write', {}] : ['create', fields];
    const body = batch.subarray(0, filled);
    isOpen = true;
    filled = 0;
    return session.request(op, { ...opening, handle, end }, { ...options, body, bulk: true });
  };
  try {
    for (;;) {
      const next = await abortable(chunks.next(), options.signal);
      if (next.done) return await flush(true);
      for (const piece of bodiesOf(next.value)) {
        if (filled + piece.length > maxBodyBytes) await flush(false);
        if (filled + piece.length > batch.length) {
          batch = Buffer.concat([batch], Math.min(2 * filled + piece.length, maxBodyBytes));
        }
        batch.set(piece, filled);
        filled += piece.length;
      }
    }
  } catch (error) {
    chunks.return?.().catch(reporting("closing a file's source"));
    if (isOpen) void session.notify('close', { handle });
    throw error;
  }
}

/** Writes to a command's stdin, or closes it, after all earlier calls. It resolves once the pipe took it. */
export function sendInput(
  session: Session,
  pid: number,
  input: Uint8Array | 'close',
  options: RequestOptions,
): Promise<void> {
  const earlier = session.inputs.get(pid) ?? Promise.resolve();
  const sent = abortable(earlier, options.signal).then(async () => {
    if (input === 'close') return void (await session.request('input', { pid, close: true }, options));
    for (const body of bodiesOf(input)) await session.request('input', { pid }, { ...options, body });
  });
  const latest = Promise.all([earlier, ended(sent)]).then(() => {
    if (session.inputs.get(pid) === latest) session.inputs.delete(pid);
  });
  session.inputs.set(pid, latest);
  return sent;
}
