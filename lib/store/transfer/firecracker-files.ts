// Snapshots as the plain files that Firecracker reads and writes.
import { readdir, rename, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { cloneFile } from '../../base/clone-file.js';
import { hasCode, unless, VmforkError } from '../../base/errors.js';
import { newId } from '../../base/ids.js';
import { allOrUndo, throwIfAborted } from '../../base/waiting.js';
import { MemoryImage } from '../../memory/index.js';
import { toOwnLayer } from '../blobs/layers.js';
import { SharedFile } from '../blobs/shared-file.js';
import { writeDiskFile } from '../disk-image.js';
import { privateFile, readSmallFile, syncPath, temporaryDirectory } from '../file-system.js';
import { checkLinkedDrives } from '../linked-drives.js';
import type { SavedState } from '../saved-state.js';
import { checkVmstate, maxVmstateBytes } from './vmstate.js';

export interface FirecrackerFiles {
  vmstate: string;
  memory: string;
  /** By the relative name under which the vmstate opens each, so start Firecracker in their directory. */
  drives: Record<string, string>;
}

/** What the vmstate of a VM that vmfork booted calls its drives. */
const exportedDrive = /^(drive|pmem)-\w{1,48}$/;

/** The path of every drive that is a plain file, the store's own and the user's. */
export function drivesOf({ files, linked }: SavedState): [name: string, path: string][] {
  return [
    ...Object.entries(files).map(([name, { path }]): [string, string] => [name, path]),
    ...Object.entries(linked).map(([name, { path }]): [string, string] => [name, path]),
  ];
}

export function destinationTaken(path: string): VmforkError {
  return new VmforkError('ALREADY_EXISTS', `${path} already exists. Remove it, or use another path.`, {
    path,
  });
}

/** The directory appears complete and flushed, or not at all. */
export async function writeFirecrackerFiles(
  state: SavedState,
  dir: string,
  signal: AbortSignal,
): Promise<FirecrackerFiles> {
  const refuseTaken = (error: unknown): undefined => {
    if (hasCode(error, 'ENOTEMPTY', 'EEXIST', 'ENOTDIR')) throw destinationTaken(dir);
    throw error;
  };
  if ((await readdir(dir).catch((error) => (hasCode(error, 'ENOENT') ? [] : refuseTaken(error))))?.length)
    throw destinationTaken(dir);

  const drives = [...Object.keys(state.disks), ...drivesOf(state).map(([name]) => name)];
  // The drives' names are fixed by the vmstate, so ours give way.
  const freeName = (name: string): string => (drives.includes(name) ? freeName(`_${name}`) : name);
  const [vmstate, memory] = [freeName('vmstate'), freeName('memory')];
  await using temporary = await temporaryDirectory(dirname(dir));
  const staging = temporary.path;
  await writeFile(join(staging, vmstate), state.vmstate, { mode: privateFile });
  await state.memory.flatten(join(staging, memory), { signal });
  for (const [name, disk] of Object.entries(state.disks))
    await writeDiskFile(await disk.layers(signal), disk.size, join(staging, name), signal);
  for (const [name, path] of drivesOf(state)) await cloneFile(path, join(staging, name), signal);
  for (const name of [...(await readdir(staging)), '.']) await syncPath(join(staging, name));
  await checkLinkedDrives(state.linked);
  throwIfAborted(signal);
  await rename(staging, dir).catch(refuseTaken);
  await syncPath(dirname(dir));
  return {
    vmstate: join(dir, vmstate),
    memory: join(dir, memory),
    drives: Object.fromEntries(drives.map((name) => [name, join(dir, name)])),
  };
}

export async function readVmstateFile(path: string): Promise<Uint8Array> {
  const vmstate = await readSmallFile(path, maxVmstateBytes, 'a vmstate');
  await checkVmstate(vmstate, path);
  return vmstate;
}

/** Copies in the drives that an export put beside its vmstate, which knows them only by relative names. */
export async function readExportedDrives(
  vmstatePath: string,
  scratchDir: string,
): Promise<Record<string, SharedFile>> {
  const dir = dirname(vmstatePath);
  const entries = (await readdir(dir, { withFileTypes: true }).catch(unless('EACCES'))) ?? [];
  const copies = entries
    .filter((entry) => entry.isFile() && exportedDrive.test(entry.name))
    .map(async ({ name }): Promise<[string, SharedFile]> => {
      await using copy = new SharedFile(join(scratchDir, newId('disk')));
      await cloneFile(join(dir, name), copy.path);
      return [name, copy.clone()];
    });
  return Object.fromEntries(await allOrUndo(copies, ([, file]) => file.close()));
}

/** Copies a Full file and its Diffs into one layer of ours, so the originals are free to go. */
export async function readMemoryFiles(
  paths: string[],
  scratchDir: string,
  signal: AbortSignal,
): Promise<MemoryImage> {
  await using image = await MemoryImage.open(paths, { signal });
  return await toOwnLayer(image, scratchDir, signal);
}
