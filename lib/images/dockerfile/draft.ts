// Where BuildKit puts what is copied, and with which owner and mode.
import { posix } from 'node:path';
import { applyChange, type Change } from '../changes.js';
import type { Attributes, RawPath, Tree, TreeNode } from '../tree.js';
import type { Workspace } from '../workspace.js';
import { type Chmod, parseChmod } from './modes.js';
import type { Owner } from './owners.js';
import { type Files, filesOf, namesIn, type Resolved, resolve, shown, walk } from './paths.js';
import { invalid } from './place.js';
import type { Source } from './sources.js';

/** The changes of a layer in the making. Their paths lead through no links, so they hold without the layers below. */
export class Draft {
  readonly changes: Change[] = [];
  readonly #tree: Tree;
  readonly #workspace: Workspace;
  readonly #owner: Owner | undefined;
  readonly #chmod: Chmod;

  /** `tree` is used up. */
  constructor(tree: Tree, workspace: Workspace, owner?: Owner, chmod: Chmod = parseChmod('')) {
    this.#tree = tree;
    this.#workspace = workspace;
    this.#owner = owner;
    this.#chmod = chmod;
  }

  /** With those above it. One that exists stays as it is. */
  async makeDirectory(path: RawPath, mode = this.#chmod.forParents ?? 0o755): Promise<Resolved> {
    const real = await this.#resolve(path);
    if (real.node?.type === 'directory') return real;
    await this.#makeMissing(real.path, { mode, uid: 0, gid: 0, ...this.#owner, mtimeSeconds: now() });
    return this.#resolve(real.path);
  }

  /** Of a directory, the contents are copied. `destination` is absolute, and is a directory if it ends in a slash. */
  async copy(files: Files, { name, node }: Source, destination: RawPath): Promise<void> {
    if (node.type !== 'directory') {
      await this.makeDirectory(destination.endsWith('/') ? destination : posix.dirname(destination));
      const target = await this.#resolve(destination);
      const isDirectory = target.node?.type === 'directory';
      if (!isDirectory) await this.makeDirectory(posix.dirname(target.path));
      return this.#put(isDirectory ? posix.join(target.path, name) : target.path, node);
    }
    const top = await this.makeDirectory(destination);
    const firstNames = new Map<TreeNode, RawPath>();
    for await (const [below, each] of walk(files, node)) {
      await this.#workspace.pace();
      if (each === node) continue;
      const path = posix.join(top.path, below);
      this.#put(path, each, firstNames.get(each));
      if (each.type === 'file' && !firstNames.has(each)) firstNames.set(each, path);
    }
  }

  /** An archive keeps its modes, replaces whatever is in its way, and cannot reach above `destination`. */
  async extract(entries: readonly Change[], destination: RawPath): Promise<void> {
    const top = await this.makeDirectory(destination, 0o755);
    const inside = filesOf({ root: top.node as Files['root'] });
    const locate = async (path: RawPath): Promise<RawPath> => {
      const { dir, base } = posix.parse(posix.join('/', path));
      return posix.resolve(top.path, `.${(await resolve(inside, dir)).path}`, base);
    };
    for (const entry of entries) {
      await this.#workspace.pace();
      const path = await locate(entry.path);
      if (path === top.path) continue;
      await this.#makeMissing(posix.dirname(path), { mode: 0o755, uid: 0, gid: 0, mtimeSeconds: now() });
      if (entry.kind === 'link') this.#add({ kind: 'link', path, target: await locate(entry.target) });
      else if (entry.kind === 'node')
        this.#add({ kind: 'node', path, node: { ...entry.node, ...this.#owner } });
      else if (entry.kind === 'directory') {
        this.#add({ kind: 'directory', path, attributes: { ...entry.attributes, ...this.#owner } });
      }
    }
  }

  #put(path: RawPath, node: TreeNode, linkTarget?: RawPath): void {
    const isDirectory = node.type === 'directory';
    const existing = this.#tree.findUnfollowed(path);
    if (existing && (existing.type === 'directory') !== isDirectory) {
      const [is, other] = isDirectory ? [`a ${existing.type}`, 'directory'] : ['a directory', node.type];
      throw invalid(
        `${shown(path)} is ${is}, which a ${other} cannot replace. Remove it first, or copy elsewhere.`,
      );
    }
    const own = {
      ...this.#owner,
      mode: node.type === 'symlink' ? 0o777 : this.#chmod.apply(node.mode, isDirectory),
    };
    if (linkTarget !== undefined) this.#add({ kind: 'link', path, target: linkTarget });
    else if (node.type !== 'directory') this.#add({ kind: 'node', path, node: { ...node, ...own } });
    else {
      const { type: _type, entries: _entries, ...attributes } = node;
      this.#add({ kind: 'directory', path, attributes: { ...attributes, ...own } });
    }
  }

  async #makeMissing(realPath: RawPath, attributes: Attributes): Promise<void> {
    if (this.#tree.findUnfollowed(realPath)?.type === 'directory') return;
    let path = '';
    for (const name of namesIn(realPath)) {
      await this.#workspace.pace();
      path += `/${name}`;
      const node = this.#tree.findUnfollowed(path);
      if (!node) this.#add({ kind: 'directory', path, attributes });
      else if (node.type !== 'directory') {
        throw invalid(`${shown(path)} is not a directory. Remove it first, or use another path.`);
      }
    }
  }

  #resolve(path: RawPath): Promise<Resolved> {
    return resolve(filesOf(this.#tree), path);
  }

  #add(change: Change): void {
    applyChange(this.#tree, change);
    this.changes.push(change);
  }
}

export function now(): number {
  return Date.now() / 1000;
}
