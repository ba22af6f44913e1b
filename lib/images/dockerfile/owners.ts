import { readStart } from '../compression.js';
import type { Tree } from '../tree.js';
import { invalid, quoted } from './place.js';

export interface Owner {
  uid: number;
  gid: number;
}

const maxId = 2 ** 32 - 2;
const maxFileBytes = 2 ** 24;

/** Reads `user` or `user:group`. As in BuildKit, a name that the stage lacks counts as root and is no error. */
export async function findOwner(text: string, tree: Tree, warn: (message: string) => void): Promise<Owner> {
  async function idsOf(name: string, path: string): Promise<number[]> {
    if (name === 'root') return [0, 0];
    if (/^\d+$/.test(name)) {
      if (Number(name) > maxId)
        throw invalid(`${quoted(name)} is too large for an id. Use at most ${maxId}.`);
      return [Number(name), Number(name)];
    }
    const file = tree.find(path);
    const lines = file?.type === 'file' ? (await readStart(file, maxFileBytes)).toString().split('\n') : [];
    const fields = lines.find((line) => line.trim().startsWith(`${name}:`))?.split(':');
    if (!fields) warn(`${quoted(name)} is not in ${path}, and is ignored as Docker ignores it`);
    return fields?.slice(2, 4).map((id) => (/^\d+$/.test(id) ? Math.min(Number(id), maxId) : 0)) ?? [];
  }
  const [user = '', group] = text.split(':');
  const [uid = 0, usualGid = 0] = await idsOf(user, '/etc/passwd');
  const [gid = usualGid] = group ? await idsOf(group, '/etc/group') : [];
  return { uid, gid };
}
