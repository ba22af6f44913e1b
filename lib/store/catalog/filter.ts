import { isDeepStrictEqual } from 'node:util';
import { checkBoolean, checkChoice, checkInteger, checkOptions, wrongType } from '../../base/arguments.js';
import { checkMetadata, checkName, isPlainObject, type Json, type Metadata } from '../values.js';

/** All that are given must hold. Numbers are compared only with numbers, and text only with text. */
export interface Comparison {
  eq?: Json;
  ne?: Json;
  gt?: number | string;
  gte?: number | string;
  lt?: number | string;
  lte?: number | string;
  in?: Json[];
  exists?: boolean;
}

export type MetadataFilter = Record<string, null | boolean | number | string | Json[] | Comparison>;

export interface LineageFilter {
  kind?: 'run' | 'snapshot';
  /** The records of one VM. */
  vm?: string;
  name?: string;
  /** The children of this record. */
  parent?: string;
  /** The descendants of this record. */
  under?: string;
  running?: boolean;
  kept?: boolean;
  /** How the run ended. */
  reason?: string;
  /** Created before this time. */
  before?: Date | string | number;
  /** Created at this time or later. */
  since?: Date | string | number;
  /** For each key, a value to equal or a comparison. */
  metadata?: MetadataFilter;
  /** A key of the metadata. Records without it come last. By default, the order is oldest first. */
  orderBy?: string;
  descending?: boolean;
  limit?: number;
}

/** A filter that has been checked. */
export interface LineageQuery extends Omit<LineageFilter, 'before' | 'since' | 'metadata' | 'descending'> {
  before: number | undefined;
  since: number | undefined;
  metadata: [key: string, Comparison][];
  descending: boolean;
}

const textKeys = ['vm', 'name', 'parent', 'under', 'reason', 'orderBy'] as const;
const booleanKeys = ['running', 'kept', 'descending'] as const;
const orderings = ['gt', 'gte', 'lt', 'lte'] as const;

export function toQuery(filter: LineageFilter): LineageQuery {
  checkOptions('filter', filter, [
    'kind',
    ...textKeys,
    ...booleanKeys,
    'before',
    'since',
    'metadata',
    'limit',
  ]);
  if (filter.kind !== undefined) checkChoice('filter.kind', filter.kind, ['run', 'snapshot']);
  if (filter.limit !== undefined) checkInteger('filter.limit', filter.limit, 0, Number.MAX_SAFE_INTEGER);
  for (const key of textKeys) if (filter[key] !== undefined) checkName(filter[key], `filter.${key}`);
  for (const key of booleanKeys) if (filter[key] !== undefined) checkBoolean(`filter.${key}`, filter[key]);
  const metadata = Object.entries(checkMetadata(filter.metadata ?? {}, 'filter.metadata'));
  return {
    ...filter,
    before: toTime('filter.before', filter.before),
    since: toTime('filter.since', filter.since),
    metadata: metadata.map(([key, test]) => [key, toComparison(`filter.metadata.${key}`, test)]),
    descending: filter.descending ?? false,
  };
}

function toTime(name: string, value: Date | string | number | undefined): number | undefined {
  if (value === undefined) return undefined;
  const time = value === null || typeof value === 'boolean' ? Number.NaN : new Date(value).getTime();
  if (Number.isNaN(time)) throw wrongType(name, 'a Date, an ISO date or a time in milliseconds', value);
  return time;
}

function toComparison(name: string, test: Json): Comparison {
  if (!isPlainObject(test)) return { eq: test };
  const comparison = checkOptions(name, test as Comparison, ['eq', 'ne', ...orderings, 'in', 'exists']);
  for (const key of orderings) {
    const bound = comparison[key];
    if (bound !== undefined && !isOrdered(bound))
      throw wrongType(`${name}.${key}`, 'a number or a string', bound);
  }
  if ('in' in comparison && !Array.isArray(comparison.in))
    throw wrongType(`${name}.in`, 'an array', comparison.in);
  if ('exists' in comparison) checkBoolean(`${name}.exists`, comparison.exists);
  return comparison;
}

export function valueAt(metadata: Metadata, key: string): Json | undefined {
  return Object.hasOwn(metadata, key) ? metadata[key] : undefined;
}

export function matchesMetadata(metadata: Metadata, tests: LineageQuery['metadata']): boolean {
  return tests.every(([key, comparison]) => satisfies(valueAt(metadata, key), comparison));
}

function satisfies(value: Json | undefined, test: Comparison): boolean {
  const holds = (bound: number | string | undefined, accept: (order: number) => boolean): boolean =>
    bound === undefined || (typeof value === typeof bound && accept(compareValues(value, bound, false)));
  return (
    (test.exists === undefined || test.exists === (value !== undefined)) &&
    (test.eq === undefined || isDeepStrictEqual(value, test.eq)) &&
    (test.ne === undefined || !isDeepStrictEqual(value, test.ne)) &&
    (test.in === undefined || test.in.some((choice) => isDeepStrictEqual(value, choice))) &&
    holds(test.gt, (order) => order > 0) &&
    holds(test.gte, (order) => order >= 0) &&
    holds(test.lt, (order) => order < 0) &&
    holds(test.lte, (order) => order <= 0)
  );
}

function isOrdered(value: unknown): value is number | string {
  return typeof value === 'number' || typeof value === 'string';
}

/** In either direction numbers come first, then text, then all that has no order. */
export function compareValues(a: Json | undefined, b: Json | undefined, descending: boolean): number {
  const rank = (value: unknown): number =>
    typeof value === 'number' ? 0 : typeof value === 'string' ? 1 : 2;
  if (!isOrdered(a) || !isOrdered(b) || typeof a !== typeof b) return rank(a) - rank(b);
  const order = Number(a > b) - Number(a < b);
  return descending ? -order : order;
}
