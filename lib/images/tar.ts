// Node's tar packages decode pax records as UTF-8, which corrupts file capabilities and other binary values.
import { ByteReader, FormatError } from './byte-reader.js';
import { parseTime } from './file-time.js';

/** All text has one character per byte. */
export interface TarHeader {
  path: string;
  /** The format's letter or digit. */
  type: string;
  linkTarget: string;
  mode: number;
  uid: number;
  gid: number;
  mtimeSeconds: number;
  major: number;
  minor: number;
  size: number;
  pax: ReadonlyMap<string, string>;
}

export interface TarEntry extends TarHeader {
  /** Where the bytes lie in the tar, unless they are stored with holes. */
  offset: number | undefined;
  /** Valid until the next entry is asked for. */
  body: AsyncIterable<Buffer>;
  /** What its names, extended headers and map of holes take. */
  headerBytes: number;
}

const blockBytes = 512;
const emptyBlock = Buffer.alloc(blockBytes);
const zeros = Buffer.alloc(2 ** 16);
const maxExtensions = 8;
const maxExtensionBytes = 2 ** 20;
const maxEmptyBytes = 2 ** 26;
const maxSparseMapBytes = 2 ** 22;
const typesWithoutData = /[1-6]/;
/** GNU's long names are records in all but form. */
const longNameKeys: Readonly<Record<string, string>> = { L: 'path', K: 'linkpath' };

/** Reads ustar, GNU and pax archives to the last byte. Tools that write layers may stop after the last datum. */
export async function* tarEntries(
  chunks: AsyncIterable<Buffer>,
  { needsEndMarker }: { needsEndMarker: boolean },
): AsyncGenerator<TarEntry, void> {
  const input = new ByteReader(chunks);
  let [pax, extensions, extensionBytes, emptyBytes] = [new Map<string, string>(), 0, 0, 0];
  let hasEnded = false;
  for (
    let block = await input.readUpTo(blockBytes);
    block.length > 0;
    block = await input.readUpTo(blockBytes)
  ) {
    hasEnded = block.equals(emptyBlock.subarray(0, block.length));
    if (hasEnded) {
      emptyBytes += blockBytes;
      if (emptyBytes > maxEmptyBytes) throw new FormatError('It has too many empty blocks');
      continue;
    }
    const header = parseHeader(block);
    if ('xgLK'.includes(header.type)) {
      extensionBytes += header.size;
      if (extensionBytes > maxExtensionBytes || ++extensions > maxExtensions)
        throw new FormatError('An extended header is too large');
      const text = (await input.read(header.size)).toString('latin1');
      const key = longNameKeys[header.type];
      if (key) pax.set(key, untilNul(text));
      else if (header.type === 'x') parseRecords(text, pax);
    } else {
      const entry = withRecords(header, pax);
      const [start, end] = [input.position, input.position + entry.size];
      const data = isSparse(pax)
        ? await sparseData(input, entry)
        : { offset: input.position, body: input.stream(entry.size) };
      const headerBytes =
        header.path.length + header.linkTarget.length + extensionBytes + input.position - start;
      yield { ...entry, ...data, headerBytes };
      await input.skip(end - input.position);
      [pax, extensions, extensionBytes] = [new Map(), 0, 0];
    }
    await input.readUpTo(-input.position & (blockBytes - 1));
  }
  if (pax.size > 0 || (needsEndMarker && !hasEnded)) throw new FormatError('It has no end marker');
}

function parseHeader(block: Buffer): TarHeader {
  if (block.length < blockBytes) throw new FormatError('It is cut short');
  const text = (at: number, length: number): string => untilNul(block.toString('latin1', at, at + length));
  const number = (at: number, length: number): number => parseNumber(block.subarray(at, at + length));
  // The checksum counts its own eight bytes as spaces.
  let sum = 0;
  for (let at = 0; at < blockBytes; at++) sum += at >= 148 && at < 156 ? 32 : (block[at] as number);
  const magic = text(257, 6);
  if (!magic.startsWith('ustar') || number(148, 8) !== sum) throw new FormatError('A header is damaged');
  // GNU's format, whose magic ends in a space, keeps other things where the prefix is.
  const prefix = magic === 'ustar' ? text(345, 155) : '';
  return {
    path: (prefix && `${prefix}/`) + text(0, 100),
    type: text(156, 1) || '0',
    linkTarget: text(157, 100),
    mode: number(100, 8),
    uid: number(108, 8),
    gid: number(116, 8),
    mtimeSeconds: number(136, 12),
    major: number(329, 8),
    minor: number(337, 8),
    size: checkSize(number(124, 12)),
    pax: new Map(),
  };
}

/** Octal text, or with the top bit set a big-endian number whose sign is the next bit. */
function parseNumber(field: Buffer): number {
  if ((field[0] as number) < 0x80)
    return Number.parseInt(field.toString('latin1').replace(/^\0+/, '') || '0', 8) || 0;
  return Number(BigInt.asIntN(8 * field.length - 1, BigInt(`0x${field.toString('hex')}`)));
}

/** Each is "<its own length> <key>=<value>\n". */
function parseRecords(text: string, records: Map<string, string>): void {
  for (let at = 0; at < text.length && text[at] !== '\0'; ) {
    const end = at + Number.parseInt(text.slice(at, at + 8), 10);
    const [, key, value] = /^\d+ ([^=]+)=(.*)\n$/s.exec(text.slice(at, end)) ?? [];
    if (key === undefined || value === undefined || !(end > at))
      throw new FormatError('An extended header is damaged');
    records.set(key, value);
    at = end;
  }
}

function withRecords(header: TarHeader, pax: ReadonlyMap<string, string>): TarHeader {
  const path = pax.get('GNU.sparse.name') || pax.get('path') || header.path;
  const type = header.type === '0' && path.endsWith('/') ? '5' : header.type;
  const mtimeSeconds = pax.get('mtime') ? parseTime(pax.get('mtime') as string) : header.mtimeSeconds;
  if (mtimeSeconds === undefined) throw new FormatError('An entry has an impossible time');
  return {
    ...header,
    ...{ path, type, pax },
    linkTarget: pax.get('linkpath') || header.linkTarget,
    uid: Number(pax.get('uid') || header.uid),
    gid: Number(pax.get('gid') || header.gid),
    mtimeSeconds: mtimeSeconds,
    size: typesWithoutData.test(type) ? 0 : checkSize(Number(pax.get('size') || header.size)),
  };
}

/** Version 1.0, which GNU tar and bsdtar write. */
export function isSparse(pax: TarHeader['pax']): boolean {
  return pax.get('GNU.sparse.major') === '1';
}

/** The data starts with lines of numbers: a count, and then the offset and length of each run. */
async function sparseData(
  input: ByteReader,
  { size: storedBytes, pax }: TarHeader,
): Promise<Pick<TarEntry, 'size' | 'offset' | 'body'>> {
  const [start, size] = [input.position, checkSize(Number(pax.get('GNU.sparse.realsize')))];
  const left = (): number => start + storedBytes - input.position;
  const damaged = (): FormatError => new FormatError("A sparse file's map is damaged");
  const numbers: number[] = [];
  for (let rest = ''; numbers.length <= 2 * (numbers[0] ?? 0); ) {
    if (left() < blockBytes || rest.length > blockBytes || input.position - start > maxSparseMapBytes)
      throw damaged();
    const lines = (rest + (await input.read(blockBytes)).toString('latin1')).split('\n');
    rest = lines.pop() as string;
    numbers.push(...lines.map((line) => checkSize(Number(line))));
  }
  // The rest is read even if no run names it, and only `size` is charged for.
  if (left() > size + blockBytes) throw damaged();

  async function* body(): AsyncGenerator<Buffer, void> {
    const runs = [...numbers.slice(1, 1 + 2 * (numbers[0] as number)), size, 0];
    for (let index = 0, at = 0; index < runs.length; index += 2) {
      const [offset, length] = runs.slice(index, index + 2) as [number, number];
      if (offset < at || offset + length > size || length > left()) throw damaged();
      for (; at < offset; at += zeros.length) yield zeros.subarray(0, offset - at);
      yield* input.stream(length);
      at = offset + length;
    }
  }
  return { size, offset: undefined, body: body() };
}

function checkSize(size: number): number {
  if (Number.isSafeInteger(size) && size >= 0) return size;
  throw new FormatError('An entry has an impossible size');
}

function untilNul(text: string): string {
  return text.split('\0', 1)[0] as string;
}
