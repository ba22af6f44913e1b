// What ${name#pattern}, ${name%pattern} and ${name/pattern/text} do to a value.
import { VmforkError } from '../../base/errors.js';
import { anything, endsOf, literal, type Token } from './glob.js';
import { invalid, quoted } from './place.js';

const maxComparisons = 2 ** 22;

export function trim(value: string, pattern: string, side: '#' | '%', isLongest: boolean): string {
  const facing = <Item>(list: Item[]): Item[] => (side === '#' ? list : list.toReversed());
  const chars = facing([...value]);
  const end = endsOf(facing(tokensOf(pattern, value)), chars).at(isLongest ? -1 : 0);
  return facing(chars.slice(end)).join('');
}

/** Gives the parts of the value between the first match, or all of them. */
export function splitAtMatches(value: string, pattern: string, isAll: boolean): string[] {
  const [chars, tokens] = [[...value], tokensOf(pattern, value)];
  // One pass backwards finds every place where a match starts.
  const backwards = endsOf(tokens.toReversed(), chars.toReversed(), [...chars.keys(), chars.length]);
  const parts: string[] = [];
  let done = 0;
  for (const start of backwards.map((offset) => chars.length - offset).reverse()) {
    if (start < done) continue;
    const end = endsOf(tokens, chars, [start]).at(-1) as number;
    if (end === done && parts.length > 0) continue;
    parts.push(chars.slice(done, start).join(''));
    done = end;
    if (!isAll) break;
  }
  return [...parts, chars.slice(done).join('')];
}

function tokensOf(pattern: string, value: string): Token[] {
  if (pattern.length * value.length > maxComparisons) {
    const message = `The pattern ${quoted(pattern)} and its value are too long to match. Do that in a RUN.`;
    throw new VmforkError('RESOURCE_LIMIT', message);
  }
  return Array.from(pattern.matchAll(/\\.?|./gsu), ([text]): Token => {
    if (text === '*') return { many: anything };
    if (text === '?') return { one: anything };
    if (!text.startsWith('\\')) return literal(text);
    if (/^\\[*?\\}/]$/.test(text)) return literal(text.charAt(1));
    throw invalid(`The pattern ${quoted(pattern)} has a stray backslash. Double it.`);
  });
}
