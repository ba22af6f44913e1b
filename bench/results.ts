import type { Figures } from './sampling.js';

export interface Row {
  /** What was measured: a method, and its place on each axis. */
  labels: Record<string, string | number>;
  figures: Figures;
}

export interface Table {
  title: string;
  rows: Row[];
}

/** A ratio against a baseline of the same run, or a size. */
export interface Target {
  name: string;
  value: number;
  bound: 'at least' | 'at most';
  limit: number;
  met: boolean;
}

export interface SuiteResult {
  tables: Table[];
  targets: Target[];
  /** What was not measured, and why. */
  skipped?: string[];
}

export interface Results {
  /** Each suite records its own setting, since one can be run again into the same file. */
  suites: Record<
    string,
    SuiteResult & { date: string; quick: boolean; guest: string; host: Record<string, unknown> }
  >;
}

export function atLeast(limit: number, name: string, value: number): Target {
  return { name, value, bound: 'at least', limit, met: value >= limit };
}

export function atMost(limit: number, name: string, value: number): Target {
  return { name, value, bound: 'at most', limit, met: value <= limit };
}
