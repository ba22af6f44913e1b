import { readFile } from 'node:fs/promises';
import { gunzipSync } from 'node:zlib';
import type { Trace } from './record/trace.js';

export const traceNames = ['first-command', 'pytest', 'heap'] as const;

export type TraceName = (typeof traceNames)[number];

export async function readTrace(name: TraceName): Promise<Trace> {
  const file = new URL(`../../bench/traces/${name}.json.gz`, import.meta.url);
  return JSON.parse(gunzipSync(await readFile(file)).toString());
}
