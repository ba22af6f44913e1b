// A Dockerfile or an ignore file, from bytes to lines.
import { isUtf8 } from 'node:buffer';
import { basename } from 'node:path';
import { VmforkError } from '../../base/errors.js';
import { compressionOf, readHead } from '../compression.js';
import { errorAt } from './place.js';

export interface Text {
  file: string;
  lines: string[];
  /** Docker ignores such bytes in a comment, so they are refused only where they count. */
  hasBadBytes: boolean;
}

const maxBytes = 2 ** 20;
const usualName = /^(docker|container)file([._-].*)?$|\.(docker|container)file$/i;

/** A file with the usual name counts unless it is an archive, so that its mistakes are reported by line. */
export async function isDockerfile(path: string): Promise<boolean> {
  const head = await readHead(path, maxBytes);
  if (compressionOf(head) || (head.toString('latin1', 257, 262) === 'ustar' && head.includes(0)))
    return false;
  if (usualName.test(basename(path))) return true;
  const lines = new TextDecoder(utf16Of(head)).decode(head).split(/[\r\n]/);
  const first = lines.map((line) => line.trim()).find((line) => line !== '' && !line.startsWith('#'));
  return /^(from|arg)[\s\\`][^\0]*$/i.test(first ?? '');
}

export async function readText(path: string): Promise<Text> {
  const [bytes, file] = [await readHead(path, maxBytes + 1), basename(path)];
  if (bytes.length > maxBytes) {
    const message = `${path} is larger than 1 MiB. Shorten it, or move its data to files of their own.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { path, maxBytes });
  }
  const refuse = (line: number, message: string): Error => errorAt({ file, line }, 'INVALID_FILE', message);
  if (utf16Of(bytes)) throw refuse(1, 'The file is in UTF-16. Save it as UTF-8.');
  const lines = new TextDecoder().decode(bytes).split('\n').map(withoutReturns);
  if (lines.length === 1 && lines[0]?.includes('\r')) {
    throw refuse(1, 'The lines end in CR alone. Save the file with LF or CRLF.');
  }
  const binary = lines.findIndex((line) => line.includes('\0'));
  if (binary >= 0) throw refuse(binary + 1, 'The line has a NUL byte. Save the file as text in UTF-8.');
  return { file, lines, hasBadBytes: !isUtf8(bytes) };
}

/** `content` is what counts of the line at `index`, and of those that continue it. */
export function checkEncoding({ file, hasBadBytes }: Text, index: number, content: string): void {
  if (!hasBadBytes || !content.includes('\ufffd')) return;
  throw errorAt({ file, line: index + 1 }, 'INVALID_FILE', 'The line is not UTF-8. Save the file as UTF-8.');
}

function withoutReturns(line: string): string {
  let end = line.length;
  while (line[end - 1] === '\r') end--;
  return line.slice(0, end);
}

function utf16Of(bytes: Buffer): string | undefined {
  return { fffe: 'utf-16le', feff: 'utf-16be' }[bytes.toString('hex', 0, 2)];
}
