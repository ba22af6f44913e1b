// Replaces variables, and removes quotes and escapes, by BuildKit's rules. These are close to a shell's.
import { VmforkError } from '../../base/errors.js';
import { invalid, quoted } from './place.js';
import { splitAtMatches, trim } from './trim.js';

export interface Expansion {
  values: Pick<ReadonlyMap<string, string>, 'get'>;
  escapeChar: string;
  /** In a heredoc, quotes are ordinary characters. */
  keepsQuotes?: boolean;
  /** Whether the base image may yet set more variables, so that `${name?}` must not fail. */
  isPartial?: boolean;
}

export const maxExpandedLength: number = 2 ** 20;
const maxDepth = 32;
const namePattern = /\p{Nd}+|[@*#?$!-]|[\p{L}\p{Nd}_]*/uy;

export function expand(text: string, { values, escapeChar, keepsQuotes, isPartial }: Expansion): string {
  let [at, depth] = [0, 0];
  const skip = (char: string): boolean => text[at] === char && ++at > 0;
  const lacks = (char: string): Error => invalid(`${quoted(text)} lacks a closing ${char}. Add it.`);
  const checkLength = (length: number): void => {
    if (length <= maxExpandedLength) return;
    throw new VmforkError(
      'RESOURCE_LIMIT',
      `${quoted(text)} expands to more than 1 MiB. Use a file instead.`,
    );
  };

  /** A pattern keeps its escapes, which mean something to the matcher. */
  function until(stop: string | undefined, keepsEscapes: boolean): string {
    let result = '';
    for (; ; checkLength(result.length)) {
      const char = text[at++];
      if (char === stop) return result;
      if (char === undefined) throw lacks(stop as string);
      if (char === '$') result += variable();
      else if (char === "'" && !keepsQuotes) result += singleQuoted();
      else if (char === '"' && !keepsQuotes) result += doubleQuoted(keepsEscapes);
      else if (char === escapeChar) result += (keepsEscapes ? char : '') + text.charAt(at++);
      else result += char;
    }
  }

  function singleQuoted(): string {
    const [start, end] = [at, text.indexOf("'", at)];
    if (end < 0) throw lacks("'");
    at = end + 1;
    return text.slice(start, end);
  }

  function doubleQuoted(keepsEscapes: boolean): string {
    let result = '';
    for (; !skip('"'); checkLength(result.length)) {
      const char = text[at++];
      if (char === undefined) throw lacks('"');
      if (char === '$') result += variable();
      else if (char !== escapeChar) result += char;
      else {
        const escapes = ['"', '$', escapeChar].includes(text.charAt(at));
        result += (keepsEscapes ? char : '') + (escapes ? text.charAt(at++) : char);
      }
    }
    return result;
  }

  function variable(): string {
    const hasBraces = skip('{');
    if (hasBraces && /[{}:]/.test(text.charAt(at))) throw unknownForm();
    namePattern.lastIndex = at;
    const name = namePattern.exec(text)?.[0] ?? '';
    at += name.length;
    if (!hasBraces && name === '') return '$';
    if (!hasBraces || skip('}')) return values.get(name) ?? '';
    if (++depth > maxDepth)
      throw invalid(`${quoted(text)} nests over ${maxDepth} variables. Use several ARGs.`);
    const result = modified(name, values.get(name));
    depth--;
    return result;
  }

  function modified(name: string, value: string | undefined): string {
    const hasColon = skip(':');
    const operator = text[at++];
    if (operator === undefined) throw lacks('}');
    if ('-+?'.includes(operator)) {
      const word = until('}', false);
      const isSet = hasColon ? Boolean(value) : value !== undefined;
      if (operator === '+') return isSet ? word : '';
      if (isSet) return value as string;
      if (operator === '-') return word;
      if (isPartial) return '';
      throw invalid(`${name} must have a value${word && ` (${word})`}. Set it with ARG, ENV or buildArgs.`);
    }
    if (!hasColon && (operator === '#' || operator === '%')) {
      const pattern = until('}', true);
      const isLongest = pattern.startsWith(operator);
      return trim(value ?? '', pattern.slice(isLongest ? 1 : 0), operator, isLongest);
    }
    if (hasColon || operator !== '/') throw unknownForm();
    const isAll = skip('/');
    const parts = splitAtMatches(value ?? '', until('/', true), isAll);
    const replacement = until('}', true);
    checkLength((parts.length - 1) * replacement.length);
    return parts.join(replacement);
  }

  function unknownForm(): Error {
    const forms = ':-, -, :+, +, :?, ?, #, ##, %, %%, / or //';
    return invalid(
      `${quoted(text)} has a substitution that Dockerfiles lack. Use ${forms}, or escape the $.`,
    );
  }

  return until(undefined, false);
}
