import { posix } from 'node:path';
import { reporting } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import type { FileOptions } from '../../sandbox/index.js';
import type { Call } from './call.js';
import type { GuestAccess } from './vm-manager.js';

export interface GuestPath {
  vm: string;
  path: string;
  user?: string;
}

export interface GuestEntry {
  /** Plain and absolute. */
  path: string;
  isDirectory: boolean;
  mode: number;
  /** Set for a symbolic link. */
  target?: string;
}

/** Their files cannot be replaced, only written to. */
const kernelFiles = /^\/(dev\/[^/]+$|proc\/|sys\/)/;

async function reach(
  { manager, signal }: Call,
  { vm, user }: GuestPath,
): Promise<[GuestAccess, FileOptions]> {
  return [await manager.guestOf(await manager.find(vm, signal), signal), { owner: user, signal }];
}

/** The entry itself, and with `deep` all that is under it. Nothing, if it is missing. */
export async function listFiles(call: Call, args: GuestPath & { deep?: boolean }): Promise<GuestEntry[]> {
  const [{ files }, options] = await reach(call, args);
  const top = await files.getInfo(args.path, options).catch((error) => {
    if (!hasCode(error, 'FILE_NOT_FOUND')) throw error;
  });
  if (!top) return [];
  const isEntered = args.deep && top.type === 'dir';
  const below = isEntered ? await files.list(top.path, { ...options, depth: 2 ** 11 }) : [];
  return [top, ...below].map(({ path, type, mode, symlinkTarget }) => ({
    path,
    isDirectory: type === 'dir',
    mode,
    target: symlinkTarget,
  }));
}

export async function readFile(call: Call, args: GuestPath): Promise<void> {
  const [{ files }, options] = await reach(call, args);
  for await (const chunk of await files.read(args.path, { ...options, format: 'stream' })) {
    await call.emit('stdout', chunk);
  }
}

/** Writes the call's input. The file appears whole or not at all. */
export async function writeFile(call: Call, args: GuestPath & { mode: number }): Promise<void> {
  const [{ files, commands }, options] = await reach(call, args);
  if (kernelFiles.test(args.path)) return void (await files.write(args.path, call.input(), options));
  const partial = posix.join(posix.dirname(args.path), `.${newId('vmfork')}`);
  try {
    const { path } = await files.write(partial, call.input(), options);
    // The agent has no request for this, and an image may have no chmod, so only a difference asks for it.
    if ((await files.getInfo(path, options)).mode !== args.mode) {
      await commands.run(['chmod', args.mode.toString(8), path], { user: args.user, signal: call.signal });
    }
    await files.rename(path, args.path, options);
  } catch (error) {
    await files.remove(partial, { owner: args.user }).catch(reporting("removing a guest's partial file"));
    throw error;
  }
}

/** Makes a directory, or with `target` a symbolic link. */
export async function makeEntry(
  call: Call,
  args: GuestPath & { mode: number; target?: string },
): Promise<void> {
  const [{ files, commands }, options] = await reach(call, args);
  if (args.target !== undefined) {
    const { path: parent } = await files.getInfo(posix.dirname(args.path), options);
    await commands.run(['ln', '-sfnT', '--', args.target, posix.join(parent, posix.basename(args.path))], {
      user: args.user,
      signal: call.signal,
    });
  } else if (await files.makeDir(args.path, options)) {
    const { path, mode } = await files.getInfo(args.path, options);
    if (mode !== args.mode)
      await commands.run(['chmod', args.mode.toString(8), path], { user: args.user, signal: call.signal });
  }
}
