import { readFile } from 'node:fs/promises';
import { gunzipSync } from 'node:zlib';

export const traceNames = ['first-command', 'pytest', 'heap'] as const;

export type TraceName = (typeof traceNames)[number];

/** A run of 4 KiB pages: of memory, of the writable disk, or of the read-only image. */
export type Touch = [
  kind: 'read' | 'write' | 'disk-read' | 'disk-write' | 'image',
  start: number,
  count: number,
];

/** What a real Linux sandbox touched after a fork, in order. bench/traces/README.md has the method. */
export interface Trace {
  name: string;
  description: string;
  guest: string;
  memoryMiB: number;
  touches: Touch[];
}

export async function readTrace(name: TraceName): Promise<Trace> {
  const file = new URL(`../../bench/traces/${name}.json.gz`, import.meta.url);
  return JSON.parse(gunzipSync(await readFile(file)).toString());
}
