import widthOf from 'fast-string-width';
import type { Metadata } from '../index.js';

/** What a terminal would act on: controls, line separators, and marks that reorder text. */
const unsafe = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}\p{Surrogate}]/gu;
const byteUnits = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];
const maxValueLength = 40;
const maxKeys = 6;

function escapeCharacter(character: string): string {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`;
}

/** One line that a terminal only displays. */
export function plain(text: string): string {
  return text.replace(unsafe, escapeCharacter);
}

export function plainLines(text: string): string {
  return text.split(/\r?\n/).map(plain).join('\n');
}

/** A guest's output, which keeps its lines and tabs but cannot move the cursor or drive the terminal. */
export function displayable(text: string): string {
  return text.replaceAll('\r', '').replace(/[^\n\t]+/g, plain);
}

/** JSON.stringify leaves some controls as they are. Escaped, they mean the same. */
export function toJson(value: unknown, indent?: number): string {
  return plainLines(JSON.stringify(value, undefined, indent));
}

export function shorten(text: string, length: number): string {
  const characters = [...text];
  return characters.length <= length ? text : `${characters.slice(0, length - 1).join('')}…`;
}

export function counted(count: number, one: string, many = `${one}s`): string {
  return `${count} ${count === 1 ? one : many}`;
}

export function formatBytes(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), byteUnits.length - 1);
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 100 ? 1 : 0))} ${byteUnits[power]}`;
}

export function formatMs(ms: number): string {
  return ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}

export function formatAge(time: string | null): string {
  if (time === null) return '-';
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const units = Object.entries({ d: 86_400, h: 3600, m: 60 });
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? ['s', 1];
  return `${Math.floor(seconds / length)}${unit}`;
}

export function formatMetadata(metadata: Metadata): string {
  const entries = Object.entries(metadata);
  const pairs = entries.slice(0, maxKeys).map(([key, value]) => {
    const text = typeof value === 'string' && /^\S+$/.test(value) ? value : JSON.stringify(value);
    return `${shorten(key, maxValueLength)}=${shorten(text, maxValueLength)}`;
  });
  if (entries.length > maxKeys) pairs.push(`+${entries.length - maxKeys} more`);
  return plain(pairs.join(' '));
}

/** Aligns the cells, and makes each safe for a terminal. */
export function table(rows: readonly (readonly string[])[]): string[] {
  const cells = rows.map((row) => row.map(plain));
  const widths: number[] = [];
  for (const row of cells) {
    for (const [column, cell] of row.entries()) widths[column] = Math.max(widths[column] ?? 0, widthOf(cell));
  }
  return cells.map((row) =>
    row
      .map((cell, column) => pad(cell, widths[column] ?? 0))
      .join('  ')
      .trimEnd(),
  );
}

/** As padEnd, but counting a terminal's columns. */
export function pad(text: string, columns: number): string {
  return text + ' '.repeat(Math.max(columns - widthOf(text), 0));
}

/** The start of the text that fits. */
export function clip(text: string, columns: number): string {
  const characters = [...text].slice(0, columns);
  while (widthOf(characters.join('')) > columns) characters.pop();
  return characters.join('');
}
