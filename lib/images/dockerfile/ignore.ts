// The rules of .dockerignore, as the walk of Docker's client applies them.
import { posix } from 'node:path';
import { matches, pathPattern, type Token } from './glob.js';
import { at, errorAt, invalid } from './place.js';
import { checkEncoding, type Text } from './text.js';

export interface Rule {
  pattern: string;
  tokens: Token[];
  /** It starts with "!", and brings back what earlier rules left out. */
  isException: boolean;
}

export interface Verdict {
  isIgnored: boolean;
  /** The rules that decided something for this path or a directory above it. They hold for all below it. */
  matched: ReadonlySet<Rule>;
}

export const topVerdict: Verdict = { isIgnored: false, matched: new Set() };
const maxRules = 10_000;

export function readRules(text: Text): Rule[] {
  const rules: Rule[] = [];
  for (const [index, line] of text.lines.entries()) {
    if (line.startsWith('#') || line.trim() === '') continue;
    checkEncoding(text, index, line);
    const place = { file: text.file, line: index + 1 };
    if (rules.push(at(place, () => toRule(line.trim()))) > maxRules) {
      throw errorAt(place, 'RESOURCE_LIMIT', `The file has more than ${maxRules} patterns. Use wildcards.`);
    }
  }
  return rules;
}

function toRule(line: string): Rule {
  const isException = line.startsWith('!');
  const given = isException ? line.slice(1).trim() : line;
  if (given === '') throw invalid('"!" has no pattern. Add one, or remove the line.');
  const pattern = posix.normalize(given).replace(/(?<=.)\/$|^\/(?=.)/g, '');
  return { pattern, tokens: pathPattern(pattern, true), isException };
}

/** `path` is relative to the context, and `parent` is the verdict on its directory. */
export function judge(rules: readonly Rule[], path: string, parent: Verdict): Verdict {
  const chars = [...path];
  let [isIgnored, { matched }] = [false, parent];
  for (const rule of rules) {
    if (!matched.has(rule)) {
      if (rule.isException !== isIgnored || !matches(rule.tokens, chars)) continue;
      matched = new Set(matched).add(rule);
    }
    isIgnored = !rule.isException;
  }
  return { isIgnored, matched };
}

/** Whether an ignored directory has to be read all the same. */
export function mayHoldExceptions(rules: readonly Rule[], directory: string): boolean {
  const prefix = `${directory}/`;
  return rules.some(({ pattern, isException }) => {
    if (!isException) return false;
    const [fixed = ''] = pattern.split(/[*?[\\]/, 1);
    const isDeepEnough = /\*\*|\[/.test(pattern) || pattern.split('/').length >= prefix.split('/').length;
    return isDeepEnough && (fixed.startsWith(prefix) || prefix.startsWith(fixed));
  });
}
