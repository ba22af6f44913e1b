// The arguments and the result of each operation. Those in the path, the query and the body are one object here.
import { z } from 'zod';
import type { OperationName } from './routes.js';
import * as v from './values.js';

export interface Schema {
  summary: string;
  args: z.ZodObject;
  /** For a stream of events, one event. */
  result: z.ZodType;
}

type Partly<Shape extends z.ZodRawShape> = { [Name in keyof Shape]: z.ZodOptional<Shape[Name]> };

/** The second set of arguments is optional. */
function args<Needed extends z.ZodRawShape>(needed: Needed): z.ZodObject<Needed, z.core.$strict>;
function args<Needed extends z.ZodRawShape, Optional extends z.ZodRawShape>(
  needed: Needed,
  optional: Optional,
): z.ZodObject<Needed & Partly<Optional>, z.core.$strict>;
function args(needed: z.ZodRawShape, optional: z.ZodRawShape = {}): z.ZodObject {
  return z.strictObject({ ...needed, ...z.object(optional).partial().shape });
}

const vm = v.name.describe('An id, a name, or the start of an id.');
const snapshot = v.name.describe("A kept snapshot's name or id, or a checkpoint's id.");
const record = v.name.describe("A record's id, a VM's id for its latest run, or a kept snapshot's name.");
const pid = z
  .int()
  .min(1)
  .max(2 ** 31 - 1);
const port = z.int().min(1).max(65_535);
const size = { cols: port, rows: port };
const nothing = z.object({});
const flag = z.boolean();
const mode = z.int().min(0).max(0o7777);
const file = { vm, path: v.text };
const as = {
  user: v.name.describe('Whose rights apply, and who owns new files.'),
  owner: v.name.describe("The same, with root's rights."),
};
const launch = { cwd: v.text, user: v.name, envs: v.variables, timeoutMs: v.duration };
const keeping = { name: v.name, metadata: v.metadata, replace: flag };

export const schemas = {
  health: {
    summary: 'Say which daemon this is',
    args: args({}),
    result: z.object({ version: z.string(), pid: z.int() }),
  },
  stats: {
    summary: 'Say what the VMs and the store cost the host',
    args: args({}),
    result: z.object({
      vms: z.array(
        z.object({
          id: z.string(),
          name: z.string().optional(),
          state: z.string(),
          pid: z.int().optional(),
          memoryBytes: v.count,
          privateBytes: v.count,
          sharedBytes: z.int(),
          cpuMs: z.number(),
        }),
      ),
      sharedBytes: v.count,
      availableBytes: z.number().optional(),
      store: z.object({ bytes: v.count, cacheBytes: v.count, snapshots: v.count, suspendedVms: v.count }),
      pool: z.object({ idle: v.count, hits: v.count, misses: v.count }),
      daemon: z.object({
        memoryBytes: v.count,
        cpuMs: z.number(),
        openRequests: v.count,
        checkpoints: v.count,
      }),
    }),
  },
  cancel: {
    summary: 'Abort a request, which is still answered once its work is undone',
    args: args({ request: v.name }),
    result: z.object({ found: flag }),
  },
  boot: {
    summary: "Boot a kernel of the host's",
    args: args(
      { kernel: v.text },
      {
        ...{ initrd: v.text, bootArgs: z.string(), ready: v.text, readyTimeoutMs: v.duration, ...v.machine },
        ...{ name: v.name, metadata: v.metadata, network: v.network },
        drives: z.array(args({ path: v.text }, { readOnly: flag, root: flag, copy: flag })),
      },
    ),
    result: v.started,
  },
  build: {
    summary: 'Build an image, as buildImage does',
    args: args(
      { from: v.text, name: v.name },
      {
        ...{ ...v.machine, replace: flag, metadata: v.metadata, envs: v.variables, diskMiB: v.count },
        ...{ kernel: v.text, network: v.network, context: v.text, buildArgs: v.variables, noCache: flag },
        contexts: v.variables,
        setup: z.array(v.commandLine),
        start: z.union([flag, v.commandLine]),
        ready: z.union([v.commandLine, z.strictObject({ port })]),
        ...{
          readyTimeoutMs: v.duration,
          bootTimeoutMs: v.duration,
          requestTimeoutMs: v.duration,
          setupTimeoutMs: v.duration,
        },
      },
    ),
    result: z.union([
      z.object({ step: z.string(), message: z.string() }),
      z.object({ output: z.string(), stream: z.enum(['stdout', 'stderr']) }),
      z.object({ image: v.snapshotInfo }).describe('The last event.'),
    ]),
  },

  listVms: {
    summary: 'List the running and suspended VMs, oldest first',
    args: args(
      {},
      {
        select: z
          .array(z.string())
          .describe('Only those that these ids, names or patterns stand for, even if they have ended.'),
        ended: flag.describe('Also those that have ended.'),
      },
    ),
    result: z.array(v.vm),
  },
  restore: {
    summary: 'Start VMs from an image, a snapshot or a checkpoint: all of them, or none',
    args: args({ from: snapshot }, { ...v.fanOut, ...v.machine }),
    result: v.started,
  },
  getVm: { summary: 'Describe a VM, even one that has ended', args: args({ vm }), result: v.vm },
  updateVm: {
    summary: "Change a VM's deadline, notes or network",
    args: args({ vm }, { ...v.terms, network: v.network }),
    result: v.vm,
  },
  kill: {
    summary: 'End a VM or discard a suspended one, and never its children',
    args: args({ vm }, { force: flag }),
    result: z.object({ killed: flag.describe('False if it had ended already.') }),
  },
  fork: {
    summary: 'Start copies of a VM from this instant: all of them, or none',
    args: args({ vm }, { ...v.fanOut, strategy: v.strategy }),
    result: v.started,
  },
  suspend: {
    summary: 'Save a VM durably, end its process and drop its deadline',
    args: args({ vm }),
    result: z.object({ suspended: flag.describe('False if it was suspended already.') }),
  },
  wake: {
    summary: 'Run a suspended VM again',
    args: args({ vm }, { memory: v.memoryMode, lifetimeMs: v.duration, ...v.terms }),
    result: v.heldVm.extend({
      woken: flag.describe('False if it was running. Its terms are then left alone.'),
    }),
  },
  rollback: {
    summary: 'Take a VM back to a snapshot or checkpoint',
    args: args({ vm, to: snapshot }, { memory: v.memoryMode }),
    result: v.heldVm.extend({ snapshot: z.string() }),
  },
  checkpoint: {
    summary: 'Capture this instant without writing it durably. It lasts until it is deleted or expires',
    args: args({ vm }, { strategy: v.strategy, expiresInMs: v.duration.describe('Default: one hour.') }),
    result: z.object({ id: z.string(), expiresAt: v.time }),
  },
  snapshot: {
    summary: 'Keep this instant durably',
    args: args({ vm }, { ...keeping, strategy: v.strategy }),
    result: v.snapshotInfo,
  },
  metrics: {
    summary: "Give a sandbox's use of processors, memory and disk",
    args: args({ vm }),
    result: z.object({
      ...{ cpuMs: v.count, oomKills: v.count, memoryUsedBytes: v.count, memoryTotalBytes: v.count },
      ...{ diskUsedBytes: v.count, diskTotalBytes: v.count },
    }),
  },
  changes: {
    summary: 'List the paths that changed since a snapshot or checkpoint',
    args: args({ vm, since: snapshot }),
    result: z.array(
      z.object({ path: z.string(), change: z.enum(['added', 'modified', 'removed']), type: v.fileType }),
    ),
  },
  readConsole: {
    summary: "Give the latest 256 KiB of a VM's console",
    args: args({ vm }, { follow: flag.describe('Goes on until it ends or is suspended.') }),
    result: z.union([
      z.object({ id: z.string() }).describe('The first event.'),
      z.object({ output: z.base64() }),
    ]),
  },
  writeConsole: {
    summary: "Type on a VM's console",
    args: args({ vm, text: z.string() }),
    result: z.object({ id: z.string() }),
  },
  connectPort: {
    summary: "Open a connection to a port of a sandbox's localhost, with the header Upgrade: tcp",
    args: args({ vm, port }),
    result: nothing,
  },

  run: {
    summary:
      'Run a command to its end. One that fails is a result too, and one that is cut short has its output in the details',
    args: args({ vm, cmd: v.commandLine }, { ...launch, stdin: z.string() }),
    result: v.exit.extend({ stdout: z.string(), stderr: z.string() }),
  },
  listCommands: {
    summary: 'List the running commands and terminals',
    args: args({ vm }, { includeFinished: flag }),
    result: z.array(
      z.object({
        ...{ pid, cmd: z.string(), args: z.array(z.string()), envs: v.variables, cwd: z.string(), pty: flag },
        exitCode: z.int().optional(),
      }),
    ),
  },
  startCommand: {
    summary: 'Start a command or a terminal, and follow it. It has no time limit unless it is given one',
    args: args(
      { vm },
      {
        ...launch,
        cmd: v.commandLine,
        terminal: z.strictObject(size).describe('Without `cmd`, it runs a shell.'),
        stdin: flag.describe('Keeps its input open.'),
        killOnDisconnect: flag.describe('By default it runs on.'),
      },
    ),
    result: v.commandEvent,
  },
  followCommand: {
    summary: 'Follow a command from the first byte that no earlier reader was given',
    args: args({ vm, pid }),
    result: v.commandEvent,
  },
  sendInput: {
    summary: "Pass the request's body to a command or terminal",
    args: args({ vm, pid }, { close: flag.describe("Then ends a command's input.") }),
    result: nothing,
  },
  signalCommand: {
    summary: 'Signal all that a command has started',
    args: args({ vm, pid }, { signal: v.name.describe('Default: SIGKILL.') }),
    result: z.object({ found: flag }),
  },
  resizeTerminal: { summary: 'Resize a terminal', args: args({ vm, pid, ...size }), result: nothing },

  readFile: { summary: 'Read a regular file', args: args(file, as), result: nothing },
  writeFile: {
    summary: "Write the request's body to a file, making its directories",
    args: args(file, {
      ...as,
      mode: mode.describe('With this, a new file replaces what was there, once it is whole.'),
      metadata: z
        .array(z.string().regex(/^[^=]+=/))
        .describe("Each is KEY=VALUE. They replace the file's metadata."),
    }),
    result: z.object({ name: z.string(), path: z.string(), type: v.fileType, metadata: v.fileMetadata }),
  },
  removeFile: {
    summary: 'Remove a file or a whole directory. A missing one is no error',
    args: args(file, as),
    result: nothing,
  },
  fileInfo: { summary: 'Describe a file, a directory or a link', args: args(file, as), result: v.entry },
  listFiles: {
    summary: 'List a directory',
    args: args(file, { ...as, depth: z.int().min(1).max(2048) }),
    result: z.array(v.entry),
  },
  makeDir: {
    summary: 'Make a directory and its parents',
    args: args(file, { ...as, mode }),
    result: z.object({ made: flag.describe('False if it was there.') }),
  },
  makeLink: {
    summary: "Make a symbolic link, with the guest's ln",
    args: args({ ...file, target: v.text }, as),
    result: nothing,
  },
  moveFile: { summary: 'Move a file or directory', args: args({ ...file, to: v.text }, as), result: v.entry },
  watchDir: {
    summary: 'Report what happens in a directory, from when the reply begins',
    args: args(file, { ...as, recursive: flag }),
    result: z.object({ name: z.string(), type: z.enum(['create', 'write', 'remove', 'rename', 'chmod']) }),
  },

  listSnapshots: {
    summary: 'List the kept snapshots, once for each name',
    args: args({}),
    result: z.array(v.snapshotInfo),
  },
  getSnapshot: {
    summary: 'Describe a snapshot or checkpoint',
    args: args({ snapshot }),
    result: v.snapshotInfo,
  },
  nameSnapshot: {
    summary: 'Keep a checkpoint durably, or give a snapshot another name',
    args: args({ snapshot }, keeping),
    result: v.snapshotInfo,
  },
  pushSnapshot: {
    summary: 'Upload what the bucket lacks of a snapshot or a checkpoint',
    args: args(
      { snapshot },
      {
        name: v.name,
        replace: flag,
        rehearse: flag.describe('Runs it for a moment, to find what a start touches. Default: true.'),
      },
    ),
    result: z.object({ id: z.string(), name: z.string(), uploadedBytes: z.number() }),
  },
  deleteSnapshot: {
    summary: 'Remove a name, all names of an id, or a checkpoint',
    args: args({ snapshot }),
    result: z.object({ freedBytes: v.count }),
  },

  findRecords: {
    summary: 'Search the lineage',
    args: args(
      {},
      {
        kind: z.enum(['run', 'snapshot']),
        ...{ vm: v.name, name: v.name, parent: v.name, under: v.name, reason: v.name, orderBy: v.name },
        ...{ running: flag, kept: flag, descending: flag, before: v.text, since: v.text },
        metadata: v.metadata.describe(
          'For each key, a value to equal, or an object of eq, ne, gt, gte, lt, lte, in and exists.',
        ),
        limit: z.int().min(0).max(100_000).describe('Default: 10000.'),
      },
    ),
    result: z.array(v.record),
  },
  getRecord: { summary: 'Give a record of the lineage', args: args({ record }), result: v.record },
  updateRecord: {
    summary: "Set keys of a record's metadata, such as a reward, durably",
    args: args({ record, metadata: v.metadata }, { replace: flag.describe('Removes the other keys.') }),
    result: v.record,
  },
  ancestors: {
    summary: 'List ancestors, the parent first',
    args: args({ record }),
    result: z.array(v.record),
  },
  descendants: {
    summary: 'List descendants, generation by generation',
    args: args({ record }, { maxDepth: v.count }),
    result: z.array(v.record),
  },
} satisfies Record<OperationName, Schema>;

export type ArgsOf<Name extends OperationName> = z.infer<(typeof schemas)[Name]['args']>;
export type ResultOf<Name extends OperationName> = z.infer<(typeof schemas)[Name]['result']>;
