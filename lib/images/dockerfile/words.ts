import { invalid } from './place.js';

export interface Word {
  /** With its quotes and escapes. */
  raw: string;
  /** Without them. */
  plain: string;
  start: number;
  hasQuotes: boolean;
  /** Whether the text ended within quotes. */
  isOpen: boolean;
}

/** Splits at the spaces that are neither quoted nor escaped. */
export function* wordsOf(text: string, escapeChar: string): Generator<Word, void> {
  for (let at = 0; at < text.length; at++) {
    const start = at;
    let [plain, quote, hasQuotes] = ['', '', false];
    for (; at < text.length && (quote || !/\s/.test(text.charAt(at))); at++) {
      const char = text.charAt(at);
      if (char === quote) quote = '';
      else if (!quote && (char === '"' || char === "'")) [quote, hasQuotes] = [char, true];
      else plain += char === escapeChar && quote !== "'" ? text.charAt(++at) : char;
    }
    if (at > start) yield { raw: text.slice(start, at), plain, start, hasQuotes, isOpen: quote !== '' };
  }
}

/** Splits at every space, as Docker does for the paths of COPY. */
export function fieldsOf(text: string): string[] {
  return text.split(/[\t\v\f\r ]+/).filter((field) => field !== '');
}

/** The first field, and the rest as it is. */
export function splitFirst(text: string): [first: string, rest: string] {
  const space = /[\t\v\f\r ]+/.exec(text);
  return space ? [text.slice(0, space.index), text.slice(space.index + space[0].length)] : [text, ''];
}

/** Text that only looks like JSON, such as `[ -f x ]` or `['a']`, is for the shell. */
export function jsonList(text: string): string[] | undefined {
  if (!text.startsWith('[')) return undefined;
  let list: unknown[];
  try {
    list = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (list.every((item): item is string => typeof item === 'string' && !item.includes('\0'))) return list;
  throw invalid('A JSON list may hold only strings without NUL. Put each item in double quotes.');
}
