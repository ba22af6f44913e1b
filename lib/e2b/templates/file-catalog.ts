import { readdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { report } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { Semaphore } from '../../base/waiting.js';
import { privateFile, syncPath } from '../../store/file-system.js';
import { type Build, type Catalog, fail, interrupted, newTemplate, type Template } from './catalog.js';

/** A directory for each template, with its record, its uploads, and a directory for each build. */
export class FileCatalog implements Catalog {
  readonly #dir: string;
  readonly #byId = new Map<string, Template>();
  readonly #byName = new Map<string, Template>();
  readonly #writing = new Semaphore(1);

  private constructor(dir: string) {
    this.#dir = dir;
  }

  static async open(dir: string): Promise<FileCatalog> {
    const catalog = new FileCatalog(dir);
    for (const id of (await readdir(dir).catch(unless('ENOENT'))) ?? []) {
      // One damaged record must not take the others, and every sandbox, off the network.
      await catalog.#load(id).catch((error) => report(`reading the template in ${join(dir, id)}`, error));
    }
    return catalog;
  }

  async count(): Promise<number> {
    return this.#byId.size;
  }

  async list(): Promise<Template[]> {
    return [...this.#byId.values()].sort((a, b) => b.createdAt.localeCompare(a.createdAt));
  }

  async find(nameOrId: string): Promise<Template | undefined> {
    return this.#byId.get(nameOrId) ?? this.#byName.get(nameOrId);
  }

  async add(name: string): Promise<Template> {
    const template = this.#byName.get(name) ?? newTemplate(name);
    this.#index(template);
    return template;
  }

  dirOf(template: Template, build?: Build): string {
    return join(this.#dir, template.id, build?.id ?? '');
  }

  async change(template: Template, edit: (latest: Template) => void): Promise<void> {
    edit(template);
    await this.save(template);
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
