// Parsers for what people type. Commander names the option in front of each complaint.
import { InvalidArgumentError } from 'commander';
import type { Json, Metadata } from '../index.js';

const mebibyte = 2 ** 20;
const durationUnits: Readonly<Record<string, number>> = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5 };

/** Units are powers of 1024, however they are spelt. A bare number counts MiB. */
export function parseBytes(text: string): number {
  const [, amount, unit = 'm'] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|b)?$/i.exec(text) ?? [];
  const power = /\d ?b$/i.test(text) ? 0 : 'kmgt'.indexOf(unit.toLowerCase()) + 1;
  const bytes = Math.round(Number(amount) * 1024 ** power);
  if (Number.isSafeInteger(bytes) && bytes > 0) return bytes;
  throw new InvalidArgumentError('Give a size such as 512M, 1GiB or 1.5g.');
}

export function parseMiB(text: string): number {
  const mib = parseBytes(text) / mebibyte;
  if (Number.isInteger(mib)) return mib;
  throw new InvalidArgumentError('Give a whole number of MiB, such as 512M or 1.5G.');
}

/** Gives milliseconds. A bare number counts seconds. */
export function parseDuration(text: string): number {
  const [, amount, unit = 's'] = /^(\d+(?:\.\d+)?)(ms|s|m|h|d)?$/.exec(text) ?? [];
  const ms = Math.ceil(Number(amount) * (durationUnits[unit] as number));
  if (Number.isSafeInteger(ms)) return ms;
  throw new InvalidArgumentError('Give a duration such as 500ms, 30s, 5m, 2h or 7d.');
}

export function integerFrom(min: number, max: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text) && Number(text) >= min && Number(text) <= max) return Number(text);
    throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
  };
}

export function collect(text: string, earlier: string[] = []): string[] {
  return [...earlier, text];
}

export function collectVariable(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const [key, value] = splitPair(text);
  return { ...earlier, [key]: value };
}

/** A value is JSON if it parses as such, so that `reward=0.5` can be compared as a number. */
export function collectMetadata(text: string, earlier: Metadata = {}): Metadata {
  const [key, value] = splitPair(text);
  return { ...earlier, [key]: jsonOrText(value) };
}

function splitPair(text: string): [key: string, value: string] {
  const at = text.indexOf('=');
  if (at < 1) throw new InvalidArgumentError('Write it as key=value.');
  return [text.slice(0, at), text.slice(at + 1)];
}

function jsonOrText(text: string): Json {
  try {
    const value = JSON.parse(text) as Json;
    // A commit such as 1234e567, or a long id, only looks like a number.
    return typeof value === 'number' && !(Math.abs(value) <= Number.MAX_SAFE_INTEGER) ? text : value;
  } catch {
    return text;
  }
}
