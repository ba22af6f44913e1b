import { outOfRange, wrongType } from '../base/arguments.js';

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
export type Metadata = Record<string, Json>;

export const maxNameLength = 255;
export const maxMetadataBytes = 65_536;
const maxJsonDepth = 32;

/** Names never become paths or SQL. SQLite would cut one at a NUL, and alter half a surrogate pair. */
export function checkName(name: unknown, label = 'name'): string {
  const expected = `text of 1 to ${maxNameLength} characters, without NUL`;
  if (typeof name !== 'string') throw wrongType(label, expected, name);
  if (name === '' || name.length > maxNameLength || /[\0\p{Surrogate}]/u.test(name)) {
    throw outOfRange(label, expected, name);
  }
  return name;
}

/** Gives a copy, so that later changes to the caller's object are not recorded. */
export function checkMetadata(value: unknown, label = 'metadata'): Metadata {
  if (!isPlainObject(value)) throw wrongType(label, 'a plain object', value);
  return checkJson(value, label) as Metadata;
}

/** Refuses what JSON would silently change, such as NaN or a Date. Undefined properties are dropped. */
export function checkJson(value: unknown, label: string): Json {
  const tooLarge = (): RangeError => new RangeError(`${label} must be at most 64 KiB as JSON.`);
  let values = 0;
  const visit = (item: unknown, path: string, depth: number): void => {
    if (++values > maxMetadataBytes) throw tooLarge();
    if (item === null || typeof item === 'string' || typeof item === 'boolean') return;
    if (Number.isFinite(item)) return;
    if (depth === maxJsonDepth) {
      throw new RangeError(`${label} must be nested at most ${maxJsonDepth} deep, and hold no cycle.`);
    }
    if (Array.isArray(item)) {
      for (const [index, element] of item.entries()) visit(element, `${path}[${index}]`, depth + 1);
    } else if (isPlainObject(item)) {
      for (const [key, field] of Object.entries(item)) {
        if (field !== undefined) visit(field, `${path}.${key.slice(0, 40)}`, depth + 1);
      }
    } else {
      throw wrongType(path, 'null, a boolean, a finite number, a string, an array or a plain object', item);
    }
  };
  visit(value, label, 0);
  const text = JSON.stringify(value);
  if (Buffer.byteLength(text) > maxMetadataBytes) throw tooLarge();
  return JSON.parse(text) as Json;
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  // Not compared with Object.prototype, which differs between realms, as it does under Jest.
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/** Whether a vmstate may open a drive under this name, relative to Firecracker's directory. */
export function isDriveName(name: string): boolean {
  return /^[\w.-]{1,128}$/.test(name) && name !== '.' && name !== '..';
}

/** A name as it appears in a message. */
export function quoted(name: string): string {
  return JSON.stringify(name);
}

export function sum(numbers: Iterable<number>): number {
  let total = 0;
  for (const number of numbers) total += number;
  return total;
}
