// Finds what a client's word stands for: an id, a name, the start of an id, or a pattern of names.
import { hasCode, VmforkError } from '../base/errors.js';
import type { SnapshotInfo } from '../index.js';

export interface Named {
  id: string;
  name: string | null;
}

const listedBy = {
  VM: 'vmfork ls',
  snapshot: 'vmfork snapshot ls',
  'snapshot or suspended VM': 'vmfork snapshot ls" or "vmfork ls',
  'VM or snapshot': 'vmfork tree',
} as const;
type Kind = keyof typeof listedBy;

/** Fewer digits than this, without `vm-` or `snap-`, are more likely a mistyped name than part of an id. */
const minBareDigits = 4;
const maxListed = 5;

let collator: Intl.Collator | undefined;

/** Such as `vm-3fa85f64`, which commands accept as a prefix. */
export function shortId(id: string): string {
  return id.replace(/^(\w+-[0-9a-f]{8})[0-9a-f]{8}$/, '$1');
}

/** Puts `try-2` before `try-10`. */
export function byName(a: { name: string | null }, b: { name: string | null }): number {
  collator ??= new Intl.Collator('en', { numeric: true });
  return collator.compare(a.name ?? '', b.name ?? '');
}

export function labelOf({ id, name }: { id: string; name?: string | null }): string {
  return name && name !== id ? name : shortId(id);
}

export function pickOne<Item extends Named>(word: string, items: readonly Item[], kind: Kind): Item {
  const found = pickAll([word], items, kind);
  if (new Set(found.map(({ id }) => id)).size > 1) throw ambiguous(word, found, kind);
  return found[0] as Item;
}

/** Each item comes once. It fails unless every word stands for one of `items`, or else of `former`. */
export function pickAll<Item extends Named>(
  words: readonly string[],
  items: readonly Item[],
  kind: Kind,
  former: readonly Item[] = [],
): Item[] {
  return [...new Set(words.flatMap((word) => pick(word, items, kind, former)))];
}

/**
 * A word that stands for something that has just gone is no typing mistake, and must not stop a batch.
 * So if `choose` finds nothing for a word, it is tried again with what there once was.
 */
export async function withFormer<Item, Result>(
  choose: (former: readonly Item[]) => Result,
  loadFormer: () => Promise<readonly Item[]>,
): Promise<Result> {
  try {
    return choose([]);
  } catch (error) {
    if (!hasCode(error, 'NOT_FOUND')) throw error;
    return choose(await loadFormer());
  }
}

/** `reference` is what to give the library: a name stands for itself alone, and an id for all of its names. */
export function pickSnapshots<Item extends Named>(
  words: readonly string[],
  kept: readonly Item[],
  former: readonly Item[] = [],
): (Item & { reference: string })[] {
  const found = words.flatMap((word) => {
    const infos = pick(word, kept, 'snapshot', former);
    const isId = (info: Item): boolean => !hasName(info, word) && startsId(info, word);
    return infos.map((info) => ({ ...info, reference: isId(info) ? info.id : (info.name ?? info.id) }));
  });
  return [...new Map(found.map((info) => [`${info.id} ${info.reference}`, info])).values()];
}

export function pickSnapshot(
  word: string,
  kept: readonly SnapshotInfo[],
): SnapshotInfo & { reference: string } {
  return pickOne(word, pickSnapshots([word], kept), 'snapshot');
}

/** VMs that have ended may share a name, which then stands for one that has not, or else the latest. */
export function preferringLatest<Item extends Named & { endedAt?: string }>(items: readonly Item[]): Item[] {
  const ranked = [...items.filter(({ endedAt }) => endedAt), ...items.filter(({ endedAt }) => !endedAt)];
  const owners = new Map(ranked.map((item) => [item.name, item]));
  return items.map((item) => (owners.get(item.name) === item ? item : { ...item, name: null }));
}

function pick<Item extends Named>(
  word: string,
  items: readonly Item[],
  kind: Kind,
  former: readonly Item[] = [],
): Item[] {
  const tests: ((item: Item) => boolean)[] = [
    ({ id }) => id === word,
    ({ name }) => name === word,
    (item) => hasName(item, word),
    (item) => startsId(item, word),
  ];
  for (const test of tests) {
    const found = items.filter(test);
    if (new Set(found.map(({ id }) => id)).size > 1) throw ambiguous(word, found, kind);
    if (found.length > 0) return found;
  }
  // Quotes around $(vmfork fork) make one word of its lines.
  const lines = word.split(/[\r\n]/).filter((line) => line.trim());
  if (lines.length > 1) return pickAll(lines, items, kind, former);
  const matching = items.filter(({ name }) => name !== null && word.includes('*') && fits(name, tidy(word)));
  if (matching.length > 0) return matching.sort(byName);
  if (former.length > 0) return pick(word, former, kind);
  const message = `There is no ${kind} ${JSON.stringify(word)}. See "${listedBy[kind]}".`;
  throw new VmforkError('NOT_FOUND', message);
}

/** Words get pasted with a space or a carriage return, and accents are composed in more than one way. */
function tidy(text: string): string {
  return text.trim().normalize();
}

function hasName({ name }: Named, word: string): boolean {
  return name !== null && tidy(name) === tidy(word);
}

function startsId({ id }: Named, word: string): boolean {
  const [, kind, digits = ''] = /^([a-z]+-)?([0-9a-f]+)$/.exec(tidy(word).toLowerCase()) ?? [];
  if (kind) return id.startsWith(kind + digits);
  return digits.length >= minBareDigits && id.startsWith(digits, id.indexOf('-') + 1);
}

/** In the pattern, `*` stands for any text. */
export function fits(name: string, pattern: string): boolean {
  const [first = '', ...middle] = pattern.split('*');
  const last = middle.pop() ?? '';
  if (!name.startsWith(first)) return false;
  let at = first.length;
  for (const part of middle) {
    if (!name.includes(part, at)) return false;
    at = name.indexOf(part, at) + part.length;
  }
  return name.slice(at).endsWith(last);
}

function ambiguous(word: string, found: readonly Named[], kind: Kind): TypeError {
  const ids = [...new Set(found.map(({ id }) => id))];
  const listed = ids.slice(0, maxListed).join(', ') + (ids.length > maxListed ? ', …' : '');
  return new TypeError(`${JSON.stringify(word)} stands for more than one ${kind}: ${listed}. Give one's id.`);
}
