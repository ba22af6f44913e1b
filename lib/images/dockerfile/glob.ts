// Wildcards for COPY, .dockerignore and variables. A regular expression could take exponential time on these.
import { invalid, quoted } from './place.js';

type Test = (char: string) => boolean;

/** One character, any number of them, or any number of whole directories. */
export type Token = { one: Test } | { many: Test } | 'directories';

export const anything: Test = () => true;
const inName: Test = (char) => char !== '/';

export function literal(wanted: string): Token {
  return { one: (char) => char === wanted };
}

/** Where a match can end, in rising order, if it begins at one of `starts`. */
export function endsOf(tokens: readonly Token[], chars: readonly string[], starts = [0]): number[] {
  let offsets = starts;
  for (const token of tokens) {
    if (offsets.length === 0) break;
    const reached: number[] = [];
    if (token === 'directories') {
      const before = new Set(offsets);
      for (let at = offsets[0] as number; at <= chars.length; at++) {
        if (before.has(at) || chars[at - 1] === '/') reached.push(at);
      }
    } else if ('one' in token) {
      for (const at of offsets) if (at < chars.length && token.one(chars[at] as string)) reached.push(at + 1);
    } else {
      for (let at of offsets) {
        if (at <= (reached.at(-1) ?? -1)) continue;
        reached.push(at);
        while (at < chars.length && token.many(chars[at] as string)) reached.push(++at);
      }
    }
    offsets = reached;
  }
  return offsets;
}

export function matches(tokens: readonly Token[], chars: readonly string[]): boolean {
  return endsOf(tokens, chars).at(-1) === chars.length;
}

export function hasWildcards(pattern: string): boolean {
  return /[*?[]/.test(pattern.replace(/\\./gs, ''));
}

/** Go's syntax for paths. With `isDeep`, two stars cross directories. */
export function pathPattern(pattern: string, isDeep: boolean): Token[] {
  const chars = [...pattern];
  const tokens: Token[] = [];
  let at = 0;
  const malformed = (): Error =>
    invalid(
      `The pattern ${quoted(pattern)} is malformed. Close each [ ], and write [[] for a bracket itself.`,
    );
  const take = (forbidden = ''): string => {
    const char = chars[at++];
    const meant = char === '\\' ? chars[at++] : char;
    if (meant === undefined || forbidden.includes(char as string)) throw malformed();
    return meant;
  };
  const skip = (char: string): boolean => chars[at] === char && ++at > 0;
  const codeOf = (char: string): number => char.codePointAt(0) as number;

  function characterClass(): Token {
    const isNegated = skip('^');
    const ranges: [number, number][] = [];
    do {
      const low = take('-]');
      ranges.push([codeOf(low), codeOf(skip('-') ? take('-]') : low)]);
    } while (!skip(']'));
    return {
      one: (char) => ranges.some(([low, high]) => codeOf(char) >= low && codeOf(char) <= high) !== isNegated,
    };
  }

  while (at < chars.length) {
    if (skip('?')) tokens.push({ one: inName });
    else if (skip('[')) tokens.push(characterClass());
    else if (!skip('*')) tokens.push(literal(take()));
    else if (!isDeep || !skip('*')) tokens.push({ many: inName });
    else {
      // Docker takes "**.log" as any path with that ending, although "a**.log" has whole directories in between.
      const isSuffix = at === 2 && chars[at] !== '/' && !/[*?[\]\\]/.test(pattern.slice(2));
      skip('/');
      tokens.push(isSuffix || at === chars.length ? { many: anything } : 'directories');
    }
  }
  return tokens;
}
