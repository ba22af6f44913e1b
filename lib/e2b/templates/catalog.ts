// The templates that were built through the gateway. Their images are snapshots, which the daemon keeps.
import { randomBytes, randomUUID } from 'node:crypto';
import { readdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { report } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { Semaphore } from '../../base/waiting.js';
import { privateFile, syncPath } from '../../store/file-system.js';
import type { Defaults } from './dockerfile.js';

export interface Build {
  id: string;
  status: 'waiting' | 'building' | 'ready' | 'error';
  /** Until it is ready, those that it will take over. */
  tags: string[];
  cpuCount: number;
  memoryMB: number;
  diskMB: number;
  createdAt: string;
  finishedAt?: string;
  reason?: { message: string; step?: string };
  defaults?: Defaults;
}

export interface Template {
  id: string;
  name: string;
  createdAt: string;
  /** Oldest first. */
  builds: Build[];
}

export const interrupted =
  'The server stopped during this build. Build again: the steps that finished are cached.';

/** A directory for each template, with its record, its uploads, and a directory for each build. */
export class Catalog {
  readonly #dir: string;
  readonly #byId = new Map<string, Template>();
  readonly #byName = new Map<string, Template>();
  readonly #writing = new Semaphore(1);

  private constructor(dir: string) {
    this.#dir = dir;
  }

  static async open(dir: string): Promise<Catalog> {
    const catalog = new Catalog(dir);
    for (const id of (await readdir(dir).catch(unless('ENOENT'))) ?? []) {
      // One damaged record must not take the others, and every sandbox, off the network.
      await catalog.#load(id).catch((error) => report(`reading the template in ${join(dir, id)}`, error));
    }
    return catalog;
  }

  get size(): number {
    return this.#byId.size;
  }

  list(): Template[] {
    return [...this.#byId.values()].sort((a, b) => b.createdAt.localeCompare(a.createdAt));
  }

  find(nameOrId: string): Template | undefined {
    return this.#byId.get(nameOrId) ?? this.#byName.get(nameOrId);
  }

  add(name: string): Template {
    const template = { id: randomBytes(10).toString('hex'), name, createdAt: now(), builds: [] };
    this.#index(template);
    return template;
  }

  dirOf(template: Template, build?: Build): string {
    return join(this.#dir, template.id, build?.id ?? '');
  }

  /** Writes the record as it is now, durably. One that has been removed stays so. */
  save(template: Template): Promise<void> {
    return this.#writing.run(async () => {
      if (!this.#byId.has(template.id)) return;
      const dir = this.dirOf(template);
      const [path, made] = [join(dir, 'template.json'), await makeDirectory(dir)];
      await writeFile(`${path}.new`, JSON.stringify(template), { mode: privateFile, flush: true });
      await rename(`${path}.new`, path);
      for (const each of [dir, ...made.map((name) => dirname(name))]) await syncPath(each);
    });
  }

  remove(template: Template): Promise<void> {
    this.#byId.delete(template.id);
    if (this.#byName.get(template.name) === template) this.#byName.delete(template.name);
    return this.#writing.run(() => rm(this.dirOf(template), { recursive: true, force: true, maxRetries: 3 }));
  }

  async #load(id: string): Promise<void> {
    const text = await readFile(join(this.#dir, id, 'template.json'), 'utf8').catch(unless('ENOENT'));
    if (text === undefined) return rm(join(this.#dir, id), { recursive: true, force: true });
    const template: Template = JSON.parse(text);
    for (const build of template.builds)
      if (build.status === 'building') fail(build, { message: interrupted });
    this.#index(template);
  }

  #index(template: Template): void {
    this.#byId.set(template.id, template);
    this.#byName.set(template.name, template);
  }
}

export function now(): string {
  return new Date().toISOString();
}

export function newBuild(request: Pick<Build, 'tags' | 'cpuCount' | 'memoryMB' | 'diskMB'>): Build {
  return { id: randomUUID(), status: 'waiting', createdAt: now(), ...request };
}

export function fail(build: Build, reason: Build['reason']): void {
  Object.assign(build, { status: 'error', reason, tags: [], finishedAt: now() });
}

export function snapshotOf(template: Template, build: Build): string {
  return `${template.name}:${build.id}`;
}

/** While a tag's next build runs, the tag stays with its ready one. */
export function findBuild({ builds }: Template, tagOrId: string): Build | undefined {
  const tagged = (wanted: Build['status']): Build | undefined =>
    builds.findLast(({ status, tags }) => status === wanted && tags.includes(tagOrId));
  return builds.find(({ id }) => id === tagOrId) ?? tagged('ready') ?? tagged('building');
}

export function moveTags({ builds }: Template, tags: readonly string[], to: Build): void {
  for (const build of builds) {
    if (build === to) build.tags = [...new Set([...build.tags, ...tags])];
    else if (build.status === 'ready') build.tags = build.tags.filter((tag) => !tags.includes(tag));
  }
}
