import { posix } from 'node:path';
import { reporting } from '../../base/diagnostics.js';
import { newId } from '../../base/ids.js';
import { deferred } from '../../base/waiting.js';
import type { EntryInfo, FileOptions, Sandbox } from '../../sandbox/index.js';
import type { ArgsOf, ResultOf } from '../api/schemas.js';
import type { Call, Operations } from './call.js';

/** Their files cannot be replaced, only written to. */
const kernelFiles = /^\/(dev\/[^/]+$|proc\/|sys\/)/;

export const files: Operations<
  | 'readFile'
  | 'writeFile'
  | 'removeFile'
  | 'fileInfo'
  | 'listFiles'
  | 'makeDir'
  | 'makeLink'
  | 'moveFile'
  | 'watchDir'
> = {
  async readFile(call, args, outlet) {
    const [box, options] = await reach(call, args);
    for await (const chunk of await box.files.read(args.path, { ...options, format: 'stream' }))
      await outlet.send(chunk);
  },

  async writeFile(call, { mode, metadata: pairs = [], ...args }) {
    const [box, options] = await reach(call, args);
    const writing = { ...options, metadata: Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/s))) };
    if (mode === undefined || kernelFiles.test(args.path))
      return box.files.write(args.path, call.input(), writing);
    const partial = posix.join(posix.dirname(args.path), `.${newId('vmfork')}`);
    try {
      await box.files.write(partial, call.input(), writing);
      await setMode(box, partial, mode, options);
      const { name, path, type, metadata } = await box.files.rename(partial, args.path, options);
      return { name, path, type, metadata };
    } catch (error) {
      await box.files
        .remove(partial, { ...options, signal: undefined })
        .catch(reporting("removing a guest's partial file"));
      throw error;
    }
  },

  async removeFile(call, args) {
    const [box, options] = await reach(call, args);
    await box.files.remove(args.path, options);
    return {};
  },

  async fileInfo(call, args) {
    const [box, options] = await reach(call, args);
    return toEntry(await box.files.getInfo(args.path, options));
  },

  async listFiles(call, args) {
    const [box, options] = await reach(call, args);
    return (await box.files.list(args.path, { ...options, depth: args.depth })).map(toEntry);
  },

  async makeDir(call, args) {
    const [box, options] = await reach(call, args);
    const made = await box.files.makeDir(args.path, options);
    if (made && args.mode !== undefined) await setMode(box, args.path, args.mode, options);
    return { made };
  },

  async makeLink(call, args) {
    const [box, options] = await reach(call, args);
    const { path: parent } = await box.files.getInfo(posix.dirname(args.path), options);
    await runAs(
      box,
      ['ln', '-sfnT', '--', args.target, posix.join(parent, posix.basename(args.path))],
      options,
    );
    return {};
  },

  async moveFile(call, args) {
    const [box, options] = await reach(call, args);
    return toEntry(await box.files.rename(args.path, args.to, options));
  },

  async watchDir(call, args, events) {
    const [box, options] = await reach(call, args);
    const end = deferred();
    const watching = { ...options, recursive: args.recursive, onExit: end.reject };
    await using _watch = await box.files.watchDir(args.path, (event) => events.send(event), watching);
    events.begin();
    await end.promise;
  },
};

async function reach(
  { manager, signal }: Call,
  { vm, user, owner }: ArgsOf<'fileInfo'>,
): Promise<[Sandbox, FileOptions]> {
  return [await manager.sandbox(vm, signal), { user, owner, signal }];
}

/** The agent has no request for this, and an image may have no chmod, so only a difference asks for it. */
async function setMode(box: Sandbox, given: string, wanted: number, options: FileOptions): Promise<void> {
  const { path, mode } = await box.files.getInfo(given, options);
  if (mode !== wanted) await runAs(box, ['chmod', wanted.toString(8), path], options);
}

function runAs(box: Sandbox, argv: string[], { user, owner, signal }: FileOptions): Promise<unknown> {
  return box.commands.run(argv, { user: user ?? owner, signal });
}

function toEntry(entry: EntryInfo): ResultOf<'fileInfo'> {
  return { ...entry, modifiedTime: entry.modifiedTime.toISOString() };
}
