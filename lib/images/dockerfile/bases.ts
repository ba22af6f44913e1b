// The images that FROM and COPY --from name.
import { type BuildProgress, readContents } from '../build-steps.js';
import type { BuildCache } from '../cache.js';
import type { RootContents, RootSource } from '../root-source.js';
import type { Tree } from '../tree.js';
import type { Workspace } from '../workspace.js';

export interface BaseReading {
  maxRootMiB: number;
  cache: BuildCache;
  workspace: Workspace;
  onProgress: ((progress: BuildProgress) => void) | undefined;
}

export async function readBase(
  from: string,
  source: RootSource,
  reading: BaseReading,
): Promise<RootContents> {
  const { maxRootMiB, cache, workspace, onProgress } = reading;
  const contents = await readContents({ from, maxRootMiB, onProgress }, source, workspace, cache);
  removeConfig(contents.tree);
  return contents;
}

/** It would come along with a COPY --from of /etc. So would the directories made for it, which have no time. */
function removeConfig(tree: Tree): void {
  tree.startLayer();
  tree.hide('/etc/vmfork/image.json');
  for (const path of ['/etc/vmfork', '/etc']) {
    const node = tree.findUnfollowed(path);
    if (node?.type === 'directory' && node.entries.size === 0 && node.mtimeSeconds === 0) tree.hide(path);
  }
}
