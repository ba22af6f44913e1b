// What a name in FROM or --from stands for, if it is not a stage.
import { realpath } from 'node:fs/promises';
import { resolve as resolvePath } from 'node:path';
import { unless, VmforkError } from '../../base/errors.js';
import { identifyRootSource, type RootSource } from '../root-source.js';
import { pathBytes, toRawPath } from '../tree.js';
import type { Workspace } from '../workspace.js';
import { type Context, listContext } from './context.js';
import { resolve } from './paths.js';
import { invalid, quoted } from './place.js';
import { isDockerfile } from './text.js';

export class ImageNames {
  readonly #given: ReadonlyMap<string, string>;
  readonly #context: Context;
  readonly #workspace: Workspace;

  constructor(contexts: Readonly<Record<string, string>>, context: Context, workspace: Workspace) {
    this.#given = new Map(Object.entries(contexts).map(([name, from]) => [shortened(name), from]));
    this.#context = context;
    this.#workspace = workspace;
  }

  /** Whether the caller has named a source for it. */
  isGiven(name: string): boolean {
    return this.#given.has(shortened(name));
  }

  /** Gives nothing for `scratch`. */
  async sourceOf(name: string): Promise<RootSource | undefined> {
    if (name === 'scratch') return undefined;
    const isPath = /^\.{0,2}\//.test(name);
    const from = this.#given.get(shortened(name)) ?? (isPath ? await this.#inContext(name) : undefined);
    if (from === undefined) return this.#inRegistry(name);
    const source = await identifyRootSource(from, this.#workspace.dir);
    if (source.kind !== 'archive' || !(await isDockerfile(source.location))) return source;
    const message = `${quoted(name)} is a Dockerfile, and not an image. Make a stage of its instructions.`;
    throw new VmforkError('UNSUPPORTED', message);
  }

  /** The path is resolved in memory, so not even the error tells what exists outside. */
  async #inContext(name: string): Promise<string> {
    const files = await listContext({ ...this.#context, rules: [] }, this.#workspace);
    const { path, node } = await resolve(files, toRawPath(name));
    const onHost = resolvePath(this.#context.dir, `.${pathBytes(path)}`);
    // A name that is not UTF-8 has just become another, which may be a link.
    if (node && (await realpath(onHost).catch(unless('ENOENT', 'ENOTDIR'))) === onHost) return onHost;
    const message = `${quoted(name)} is not in the context, which no path or link can leave. Check the path, or name a source elsewhere with contexts (--build-context).`;
    throw new VmforkError('FILE_NOT_FOUND', message, { path: name });
  }

  #inRegistry(name: string): Promise<RootSource> {
    return identifyRootSource(`docker://${name}`, this.#workspace.dir).catch((error: unknown) => {
      if (!(error instanceof TypeError)) throw error;
      throw invalid(
        `${quoted(name)} is not an image's name. Write name:tag in lower case, or a path that starts with ./.`,
      );
    });
  }
}

/** Docker compares names without the parts that it would fill in. */
function shortened(name: string): string {
  return name.replace(/^((index\.)?docker\.io\/)?(library\/(?=[^/]+$))?/, '').replace(/:latest$/, '');
}
