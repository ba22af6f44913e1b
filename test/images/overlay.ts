// What a guest's overlay would show of some file systems, as debugfs reads them.
import { execFileSync } from 'node:child_process';
import { findTool } from '#lib/base/run-tool.js';
import { checkFileSystem } from './harness.js';

interface Found {
  /** Equal for the names of one file. */
  identity: string;
  mode: string;
  owner: string;
  size: string;
  entries?: Map<string, Found>;
}

async function readFileSystem(path: string): Promise<Map<string, Found>> {
  await checkFileSystem(path);
  const debugfs = await findTool({ program: 'debugfs', debianPackage: 'e2fsprogs' });
  const root = new Map<string, Found>();
  for (let level = [{ inode: '2', entries: root }]; level.length > 0; ) {
    const input = level.map(({ inode }) => `ls -p <${inode}>\n`).join('');
    const output = execFileSync(debugfs, ['-f', '-', path], { input, encoding: 'latin1', stdio: 'pipe' });
    const listings = output.split(/^debugfs: .*$/m).slice(1);
    level = level.flatMap((parent, index) =>
      [...listings[index].matchAll(/^\/(\d+)\/(\d+)\/(\d+\/\d+)\/([^/]+)\/(\d*)\/$/gm)].flatMap(
        ([, inode, mode, owner, name, size]) => {
          if (name === '.' || name === '..') return [];
          const entries = mode.startsWith('04') ? new Map<string, Found>() : undefined;
          parent.entries.set(name, { identity: `${path}:${inode}`, mode, owner, size, entries });
          return entries ? [{ inode, entries }] : [];
        },
      ),
    );
  }
  return root;
}

/** A line for each path, which names the first of its hard links. The topmost comes first, and no image may hold a device. */
export async function listOverlay(fileSystems: readonly string[]): Promise<string[]> {
  const lines: string[] = [];
  const firstNames = new Map<string, string>();
  function visit(prefix: string, directories: Map<string, Found>[]): void {
    for (const name of [...new Set(directories.flatMap((each) => [...each.keys()]))].sort()) {
      const stack = directories.flatMap((each) => each.get(name) ?? []);
      const [{ identity, mode, owner, size }] = stack;
      const isWhiteout = mode === '020000';
      if (isWhiteout) continue;
      if (!firstNames.has(identity)) firstNames.set(identity, prefix + name);
      lines.push(`${prefix}${name} ${mode} ${owner} ${size} ${firstNames.get(identity)}`);
      const end = [...stack, undefined].findIndex((found) => !found?.entries);
      visit(
        `${prefix}${name}/`,
        stack.slice(0, end).flatMap(({ entries }) => entries ?? []),
      );
    }
  }
  visit('', await Promise.all(fileSystems.map(readFileSystem)));
  return lines;
}
