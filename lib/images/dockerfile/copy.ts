// COPY and ADD, which need no guest.
import { writeFile } from 'node:fs/promises';
import { join, posix } from 'node:path';
import type { Change } from '../changes.js';
import { pathBytes, Tree, toRawPath } from '../tree.js';
import { Budget, type Workspace } from '../workspace.js';
import { isArchive, unpack } from './archive.js';
import type { Contents } from './contents.js';
import { Draft, now } from './draft.js';
import type { Copy } from './instructions.js';
import { parseChmod } from './modes.js';
import { findOwner } from './owners.js';
import type { Files } from './paths.js';
import { findSources, type Source } from './sources.js';
import type { Stage } from './stage.js';
import { contentOf } from './statements.js';

export interface Copying {
  stage: Stage;
  /** What is copied from. */
  files: Files;
  contents: Contents;
  maxMiB: number;
  /** An empty directory that lasts until the layer is written. */
  scratch: string;
  workspace: Workspace;
  warn(message: string): void;
}

export interface PreparedCopy {
  /** All that the result depends on, except the stage's files. */
  inputs: unknown;
  draft(): Promise<Change[]>;
}

export async function prepareCopy(step: Copy, copying: Copying): Promise<PreparedCopy> {
  const { stage, files, contents, maxMiB, scratch, workspace } = copying;
  const { settings } = stage;
  const destination = toRawPath(destinationOf(settings.expand(step.destination), settings.workdir));
  const [chown, mode] = [settings.expand(step.chown), settings.expand(step.chmod)];
  const owner = chown === '' ? undefined : await findOwner(chown, stage.tree, copying.warn);
  const chmod = parseChmod(mode);

  const found: Source[][] = [];
  for (const source of step.sources) found.push(await findSources(files, settings.expand(source), step.from));
  const inline: Source[] = [];
  for (const [index, heredoc] of step.heredocs.entries()) {
    const text = heredoc.isQuoted ? contentOf(heredoc) : settings.expandHeredoc(contentOf(heredoc));
    const content = { source: join(scratch, `heredoc${index}`), offset: 0, size: Buffer.byteLength(text) };
    await writeFile(content.source, text);
    const attributes = { mode: 0o644, uid: 0, gid: 0, mtimeSeconds: now() };
    inline.push({
      name: toRawPath(posix.basename(heredoc.name)),
      node: { ...attributes, ...content, type: 'file' },
    });
  }
  const sources = [...found.flat(), ...inline];
  const [budget, fingerprints] = [new Budget(maxMiB), [] as string[][]];
  for (const { name, node } of sources)
    fingerprints.push([name, await contents.fingerprint(files, node, budget)]);

  async function draft(): Promise<Change[]> {
    // With --link, Docker copies into an empty root and lays that on the stage. With --chmod it ignores --link.
    const below = step.link && mode === '' ? new Tree() : await stage.tree.clone(workspace);
    const [layer, unpacked] = [new Draft(below, workspace, owner, chmod), new Budget(maxMiB)];
    for (const [index, source] of sources.entries()) {
      const mayUnpack = step.unpacks && !inline.includes(source);
      const file = mayUnpack &&
        source.node.type === 'file' && { ...source.node, label: pathBytes(source.name).toString() };
      if (file && (await isArchive(file, workspace.signal))) {
        await layer.extract(
          await unpack(file, join(scratch, `archive${index}`), unpacked, workspace),
          destination,
        );
      } else await layer.copy(files, source, destination);
    }
    return layer.changes;
  }
  return { inputs: ['copy', destination, owner, mode, step.link, step.unpacks, fingerprints], draft };
}

function destinationOf(given: string, workdir: string): string {
  const isDirectory = /(^|\/)\.?$/.test(given);
  return posix.join(posix.resolve('/', workdir, given), isDirectory ? '/' : '');
}
