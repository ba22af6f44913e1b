import { posix } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { type Tree, toRawPath } from './tree.js';

/** A container engine makes these as it starts a container, so no step of a build may see them. */
export function addVolumes(tree: Tree, volumes: Iterable<string> = []): void {
  for (const volume of volumes) {
    if (tree.findOrMakeDirectory(toRawPath(posix.resolve('/', volume))).type === 'directory') continue;
    const message = `The VOLUME ${JSON.stringify(volume)} is not a directory. Name the directory that holds it.`;
    throw new VmforkError('INVALID_FILE', message, { path: volume });
  }
}
