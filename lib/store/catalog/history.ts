// What the lineage is told, on its way to the catalogue.
import { report } from '../../base/diagnostics.js';
import type { Json, Metadata } from '../values.js';

export interface NewRecord {
  id: string;
  kind: 'run' | 'snapshot';
  parent: string | null;
  vm?: string;
  name?: string;
  metadata?: Metadata;
  /** The VM whose metadata a new VM starts with. */
  metadataFrom?: string;
  timings?: Readonly<Record<string, number>>;
  details?: Json;
}

export interface Ending {
  reason: string;
  cause?: string;
  code?: number;
  signal?: string;
  error?: string;
}

export interface Amendment {
  timings?: Readonly<Record<string, number>>;
  details?: Json;
  ended?: Ending;
}

/** Metadata, timings, details and the ending are JSON text, taken when the entry was made. */
export type HistoryEntry =
  | {
      type: 'record';
      id: string;
      at: number;
      kind: string;
      parent: string | null;
      vm: string | null;
      name: string | null;
      owner: string | null;
      metadata: string | null;
      metadataFrom: string | null;
      timings: string | null;
      details: string | null;
    }
  | {
      type: 'amend';
      id: string;
      at: number;
      timings: string | null;
      details: string | null;
      ended: string | null;
    };

/** A run belongs to the lease of its process until it ends, which is how a lost one is recognised. */
export function toRecordEntry(node: NewRecord, lease: string): HistoryEntry {
  return {
    type: 'record',
    id: String(node.id),
    at: Date.now(),
    kind: String(node.kind),
    parent: text(node.parent),
    vm: text(node.vm),
    name: text(node.name),
    owner: node.kind === 'run' ? lease : null,
    metadata: encode(node.metadata),
    metadataFrom: text(node.metadataFrom),
    timings: encode(node.timings, toMicroseconds),
    details: encode(node.details),
  };
}

export function toAmendEntry(id: string, { timings, details, ended }: Amendment): HistoryEntry {
  return {
    type: 'amend',
    id: String(id),
    at: Date.now(),
    timings: encode(timings, toMicroseconds),
    details: encode(details),
    ended: encode(ended),
  };
}

function text(value: unknown): string | null {
  return typeof value === 'string' ? value : null;
}

/** Further digits of a time in milliseconds are noise, and would be a fifth of a record's size. */
function toMicroseconds(_key: string, value: unknown): unknown {
  return typeof value === 'number' ? Math.round(value * 1000) / 1000 : value;
}

/** A field that is not JSON is left out, since losing it is better than failing a fork. */
function encode(value: unknown, replacer?: typeof toMicroseconds): string | null {
  try {
    const json: string | undefined = JSON.stringify(value ?? undefined, replacer);
    return json === undefined || json === '{}' ? null : json;
  } catch (error) {
    report('encoding a record of the lineage', error);
    return null;
  }
}
