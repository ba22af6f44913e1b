import { open, rm, truncate } from 'node:fs/promises';
import { resolve } from 'node:path';
import { checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { rethrow } from '../base/errors.js';
import { runTool, type Tool } from '../base/run-tool.js';
import type { WaitOptions } from '../base/waiting.js';

export const mke2fs: Tool = { program: 'mke2fs', debianPackage: 'e2fsprogs' };

const mebibyte = 2 ** 20;
const blockBytes = 4096;
const inodeBytes = 256;

/** Spelt out, since the host's defaults may include features that the guest's kernel lacks. */
const features =
  'none,sparse_super,large_file,huge_file,filetype,dir_index,dir_nlink,ext_attr,extent,flex_bg,extra_isize';
const commonArgs: readonly string[] = [
  '-q',
  '-F',
  '-t',
  'ext4',
  '-m',
  '0',
  '-b',
  `${blockBytes}`,
  '-I',
  `${inodeBytes}`,
];

/** Makes an empty, sparse ext4 file system for a sandbox's writes. The file must not exist. */
export async function makeOverlayDisk(path: string, mib: number, options: WaitOptions = {}): Promise<void> {
  const disk = resolve(checkText('path', path));
  checkInteger('mib', mib, 16, 2 ** 22);
  const { signal } = checkOptions('options', options, ['signal']);
  await (await open(disk, 'wx', 0o600).catch(rethrow)).close();
  try {
    await truncate(disk, mib * mebibyte);
    // Tables that are left to the guest get zeroed after it boots, which would fill the file and slow each clone.
    // Here mke2fs finds that holes read as zeros, and marks the tables as done without writing them.
    const extended = 'lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0';
    const args = [
      ...commonArgs,
      '-O',
      `${features},has_journal,uninit_bg`,
      '-i',
      '16384',
      '-E',
      extended,
      disk,
    ];
    await runTool(mke2fs, args, { signal });
  } catch (error) {
    await rm(disk, { force: true });
    rethrow(error);
  }
}
