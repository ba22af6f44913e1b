// What the daemon's requests and replies are made of. The library checks the finer points of each option.
import { z } from 'zod';
import type { Metadata, Origin } from '../../index.js';

export const text = z.string().min(1).max(4096);
export const name = z.string().min(1).max(255);
export const duration = z
  .int()
  .min(0)
  .max(2 ** 31 - 1);
export const count = z.int().min(0);
export const time = z.iso.datetime();
export const variables = z.record(z.string().min(1), z.string());
export const metadata = z.record(z.string(), z.unknown()) as z.ZodType<Metadata, Metadata>;
export const commandLine = z
  .union([z.string(), z.array(z.string()).min(1)])
  .describe('A script for the shell, or a program and its arguments, which no shell sees.');
export const memoryMode = z.enum(['auto', 'shared', 'lazy', 'mapped']);
export const strategy = z.enum(['auto', 'live', 'copy']);

const destinations = z.array(text).max(1024).optional();
export const network = z
  .union([z.boolean(), z.strictObject({ allow: destinations, deny: destinations, dns: destinations })])
  .describe('`false` closes everything.')
  .meta({ id: 'Network' });

export const limits = z
  .strictObject({
    cpus: z.number().min(0.01).max(4096),
    memoryMiB: z.int().min(1),
    processes: z.int().min(1),
  })
  .partial()
  .meta({ id: 'Limits' });

export const machine = {
  memoryMiB: z
    .int()
    .min(1)
    .max(2 ** 20),
  vcpus: z.int().min(1).max(32),
};

export const onExpiry = z.enum(['kill', 'suspend']);

/** What the daemon keeps for a VM, through suspensions and its own restarts. A fork's children inherit it. */
export const terms = {
  expiresInMs: z
    .int()
    .min(0)
    .max(2 ** 40)
    .nullable()
    .describe('Its deadline from now, or null for none.'),
  onExpiry: onExpiry.describe('Default: kill.'),
  wakesOnRequest: z.boolean().describe('While it is suspended, any request for its guest wakes it.'),
  wakesForMs: count.max(2 ** 40).describe('Its deadline after a request has woken it. Default: none.'),
  annotations: metadata.describe(
    "A client's own notes, up to 256 KiB. They are merged by key, and not in the lineage.",
  ),
};

export const child = z
  .strictObject({ name, metadata, envs: variables, network, limits })
  .partial()
  .meta({ id: 'Child' });

export const fanOut = {
  count: z.int().min(1).max(1000).describe('Default: the length of `children`, or 1.'),
  children: z.array(child).min(1).max(1000).describe('Options for each, which override the common ones.'),
  ...child.shape,
  name: name.describe('Several are numbered, as name-1. No two VMs get the same.'),
  memory: memoryMode,
  lifetimeMs: duration.describe(
    "A sandbox's setting, which its snapshots keep, and which starts again at each wake.",
  ),
  ...terms,
};

const held = {
  id: z.string(),
  name: z.string().nullable(),
  pid: z.int().optional().describe("Firecracker's."),
  holderPid: z.int().describe("The daemon's."),
  memoryMiB: z.number(),
  vcpus: z.int(),
  sandbox: z.boolean().describe('Whether it has an agent, and so commands and files.'),
  simulated: z.boolean(),
  expiresAt: time.optional(),
  onExpiry: onExpiry.optional(),
  wakesOnRequest: z.boolean().optional(),
  wakesForMs: count.optional(),
  interrupted: z
    .boolean()
    .optional()
    .describe("The daemon's end suspended it, and its next request wakes it."),
  annotations: metadata.optional(),
  host: z.string().optional().describe('In a fleet, the id of the host that runs it.'),
};

export const heldVm = z.object(held).meta({ id: 'RunningVm' });

export const vm = z
  .object(held)
  .partial()
  .extend({
    id: held.id,
    name: held.name,
    state: z
      .string()
      .describe('running, suspended, elsewhere if another program runs it, or else how it ended.'),
    createdAt: time,
    endedAt: time.optional(),
    error: z.string().optional(),
    from: z.string().nullable().describe('The snapshot that it first started from.'),
    metadata,
  })
  .meta({ id: 'Vm' });

const timings = z.record(z.string(), z.number());

export const started = z
  .object({
    vms: z.array(heldVm),
    parent: z.string().optional(),
    snapshot: z.string().optional(),
    strategy: z.enum(['live', 'copy']).optional(),
    memory: z.enum(['shared', 'lazy', 'mapped']).optional(),
    fallback: z.string().optional(),
    timings: timings.optional(),
    disks: z.array(z.object({ id: z.string(), mode: z.string(), copiedBytes: count }).loose()).optional(),
  })
  .meta({ id: 'Started' });

export const snapshotInfo = z
  .object({
    id: z.string(),
    name: z.string().nullable(),
    parent: z.string().nullable().describe('The run that it was taken from.'),
    createdAt: time.nullable(),
    keptAt: time.nullable(),
    metadata,
    origin: z.unknown().describe('The Firecracker, kernel and processor that took it.') as z.ZodType<
      Origin,
      Origin
    >,
    memoryBytes: count,
    ownBytes: count,
    sharedBytes: count,
    layers: count,
  })
  .meta({ id: 'Snapshot' });

export const record = z
  .object({
    id: z.string(),
    kind: z.enum(['run', 'snapshot']),
    parent: z.string().nullable(),
    vm: z.string().nullable(),
    name: z.string().nullable(),
    createdAt: time,
    ended: z
      .object({ at: time, reason: z.string(), cause: z.string().optional(), error: z.string().optional() })
      .nullable(),
    kept: z.boolean(),
    metadata,
    timings,
    details: z.unknown(),
  })
  .meta({ id: 'LineageRecord' });

export const exit = z
  .object({
    exitCode: z.int().describe('After a signal, 128 plus its number.'),
    signal: z.string().optional(),
    oomKills: count.optional(),
    outOfMemory: z.literal(true).optional(),
  })
  .meta({ id: 'Exit' });

export const commandEvent = z
  .union([
    z.object({ pid: z.int(), skippedBytes: count }).describe('The first event.'),
    z.object({ stdout: z.base64() }).describe("A terminal's output too."),
    z.object({ stderr: z.base64() }),
    z.object({ exit }).describe('The last.'),
  ])
  .meta({ id: 'CommandEvent' });

export const fileType = z.enum(['file', 'dir']);

export const fileMetadata = z.record(z.string(), z.string()).optional();

export const entry = z
  .object({
    name: z.string(),
    path: z.string(),
    type: fileType.describe("For a symbolic link, its target's."),
    size: z.number(),
    mode: z.int(),
    permissions: z.string(),
    owner: z.string(),
    group: z.string(),
    modifiedTime: z.string(),
    symlinkTarget: z.string().optional(),
    metadata: fileMetadata,
  })
  .meta({ id: 'Entry' });

export const failure = z
  .object({
    error: z.object({
      code: z.string().describe("One of vmfork's error codes, or INVALID_ARGUMENT."),
      message: z.string(),
      details: z.record(z.string(), z.unknown()).optional(),
    }),
  })
  .describe('It can also be the last line of a stream of events.')
  .meta({ id: 'Failure' });
