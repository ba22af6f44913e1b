import { open, rm, truncate } from 'node:fs/promises';
import { resolve } from 'node:path';
import { checkInteger, checkOptions, checkText } from '../base/arguments.js';
import { rethrow } from '../base/errors.js';
import { runTool, type Tool } from '../base/run-tool.js';
import type { WaitOptions } from '../base/waiting.js';

export const mke2fs: Tool = { program: 'mke2fs', debianPackage: 'e2fsprogs' };

/**
 * Spelt out, since the host's defaults may include features that the guest's kernel lacks. There is no journal:
 * a disk is only ever seen together with the memory of the same instant, so no crash is recovered from.
 */
const features = [
  'none,sparse_super,sparse_super2,uninit_bg,flex_bg',
  'large_file,huge_file,filetype,dir_index,dir_nlink,ext_attr,extent,extra_isize',
].join();
/** Neither spare superblocks nor inode tables are written, so an empty disk costs next to nothing. */
const extendedOptions = 'num_backup_sb=0,lazy_itable_init=1,root_owner=0:0';

/** Makes an empty, sparse ext4 file system for a sandbox's writes. The file must not exist. */
export async function makeOverlayDisk(path: string, mib: number, options: WaitOptions = {}): Promise<void> {
  const disk = resolve(checkText('path', path));
  checkInteger('mib', mib, 16, 2 ** 22);
  const { signal } = checkOptions('options', options, ['signal']);
  await (await open(disk, 'wx', 0o600).catch(rethrow)).close();
  try {
    await truncate(disk, mib * 2 ** 20);
    const sizes = ['-b', '4096', '-I', '256', '-i', '16384', '-m', '0'];
    await runTool(mke2fs, ['-qF', '-t', 'ext4', ...sizes, '-O', features, '-E', extendedOptions, disk], {
      signal,
    });
  } catch (error) {
    await rm(disk, { force: true });
    rethrow(error);
  }
}
