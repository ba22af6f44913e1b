// This entry point loads in a quarter of the time of zod's main one, and a first restore waits for it.
import { z } from 'zod/v3';
import { isDriveName, type Json } from '../../values.js';
import { damagedStore } from './failures.js';

const count = z.number().int().nonnegative();
const driveName = z.string().refine(isDriveName, "Expected a drive's name");

const jsonText = z.string().transform((text, context): Json => {
  try {
    return JSON.parse(text) as Json;
  } catch (error) {
    context.addIssue({ code: 'custom', message: (error as Error).message });
    return z.NEVER;
  }
});

const linkedDrive = z.object({
  name: driveName,
  path: z.string().min(1),
  size: count,
  mtimeMs: z.number(),
  sample: z.string().optional(),
});

const stack = z.array(z.tuple([count, count]));

const stateRow = z
  .object({
    memory_bytes: count.positive().multipleOf(4096),
    origin: jsonText.pipe(z.object({ firecracker: z.string(), cpu: z.string(), kernel: z.string() })),
    layers: jsonText.pipe(stack),
    stacks: jsonText.pipe(z.array(z.object({ name: driveName, bytes: count.max(2 ** 42), layers: stack }))),
    disks: jsonText.pipe(z.array(z.tuple([count, driveName]))),
    linked: jsonText.pipe(z.array(linkedDrive)),
    machine: jsonText,
  })
  .transform(({ memory_bytes, ...rest }) => ({ memoryBytes: memory_bytes, ...rest }));

export function parseStateRow(dir: string, id: string, row: unknown): z.output<typeof stateRow> {
  const { data, error } = stateRow.safeParse(row);
  if (data) return data;
  const issues = error.issues.slice(0, 3).map(({ path, message }) => `${path.join('.')}: ${message}`);
  throw damagedStore(dir, `the manifest of ${id} is not valid (${issues.join('; ')})`);
}
