// Parsers for what people type. Commander names the option in front of each complaint.
import { InvalidArgumentError } from 'commander';
import type { Json, Metadata } from '../index.js';

const mebibyte = 2 ** 20;
const amountPattern = /(\d+(?:\.\d+)?|\.\d+)\s*/.source;
const sizePattern = new RegExp(`^${amountPattern}(?:([kmgt])i?b?|(b))?$`);
const durationUnits: readonly [spelling: RegExp, ms: number][] = [
  [/^(ms|msecs?)$/, 1],
  [/^(s|secs?|seconds?)$/, 1e3],
  [/^(m|mins?|minutes?)$/, 6e4],
  [/^(h|hrs?|hours?)$/, 36e5],
  [/^(d|days?)$/, 864e5],
  [/^(w|weeks?)$/, 6048e5],
];

/** Units are powers of 1024, however they are spelt. A bare number counts MiB. */
export function parseBytes(text: string): number {
  const [, amount, unit = 'm', isBytes] = sizePattern.exec(text.trim().toLowerCase()) ?? [];
  const bytes = Math.round(Number(amount) * 1024 ** (isBytes ? 0 : 'kmgt'.indexOf(unit) + 1));
  if (Number.isSafeInteger(bytes) && bytes > 0) return bytes;
  // 1,024M and 1,5G use the comma in opposite ways.
  throw new InvalidArgumentError(
    `Give a size such as 512M, 1GiB or 1.5g${text.includes(',') ? ', without a comma' : ''}.`,
  );
}

export function parseMiB(text: string): number {
  const mib = parseBytes(text) / mebibyte;
  if (Number.isInteger(mib)) return mib;
  throw new InvalidArgumentError('Give a whole number of MiB, such as 512M or 1.5G.');
}

/** Gives milliseconds. A bare number counts seconds. */
export function parseDuration(text: string): number {
  const spelt = text
    .trim()
    .toLowerCase()
    .replace(/^[\d.]+$/, '$&s');
  const parts = [...spelt.matchAll(new RegExp(`${amountPattern}([a-z]+)\\s*`, 'gy'))];
  const lengths = parts.map(
    ([, amount, unit = '']) => Number(amount) * Number(durationUnits.find(([name]) => name.test(unit))?.[1]),
  );
  const ms = Math.ceil(Number(lengths.reduce((sum, length) => sum + length, 0).toFixed(6)));
  if (spelt && parts.map(([part]) => part).join('') === spelt && Number.isSafeInteger(ms)) return ms;
  throw new InvalidArgumentError('Give a duration such as 500ms, 30s, 5m, 1h30m or 7d.');
}

/** The space or carriage return that comes with a pasted name is no part of it. */
export function parseName(text: string): string {
  const name = text.trim().normalize();
  if (name && [...name].length <= 255) return name;
  throw new InvalidArgumentError('Give a name of 1 to 255 characters.');
}

export function integerFrom(min: number, max: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text.trim()) && Number(text) >= min && Number(text) <= max) return Number(text);
    throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
  };
}

export function collect(text: string, earlier: string[] = []): string[] {
  return [...earlier, text];
}

export function collectVariable(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const inherited = Object.hasOwn(process.env, text) ? process.env[text] : undefined;
  const [key, value] = inherited === undefined ? splitPair(text) : [text, inherited];
  return { ...earlier, [key]: value };
}

/** A value is JSON if it parses as such, so that `reward=0.5` can be compared as a number. */
export function collectMetadata(text: string, earlier: Metadata = {}): Metadata {
  const [key, value] = splitPair(text);
  return { ...earlier, [key.trim()]: jsonOrText(value.trim()) };
}

function splitPair(text: string): [key: string, value: string] {
  const at = text.indexOf('=');
  if (at < 1) throw new InvalidArgumentError('Write it as key=value.');
  return [text.slice(0, at), text.slice(at + 1)];
}

/** A version such as 3.10, or a commit such as 12345e6, only looks like JSON: it does not print back the same. */
function jsonOrText(text: string): Json {
  try {
    const value = JSON.parse(text) as Json;
    // Spaces and escapes are spelling, and no part of the value.
    const typed = text.replace(/("(?:[^"\\]|\\.)*")|\s+/g, (_, quoted?: string) =>
      quoted ? JSON.stringify(JSON.parse(quoted)) : '',
    );
    // Other programs would round a long id.
    const isLong = typeof value === 'number' && Math.abs(value) > Number.MAX_SAFE_INTEGER;
    return JSON.stringify(value) === typed && !isLong ? value : text;
  } catch (error) {
    if (error instanceof SyntaxError) return text;
    throw error;
  }
}
