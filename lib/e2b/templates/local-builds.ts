import { link, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { reporting } from '../../base/diagnostics.js';
import { makeDirectory } from '../../base/make-directory.js';
import { ended, Semaphore } from '../../base/waiting.js';
import { privateFile } from '../../store/file-system.js';
import { BuildLog, type LogEntry } from './build-log.js';
import {
  type BuildOf,
  Builds,
  markBuilding,
  maxQueued,
  maxRunning,
  type Order,
  queueIsFull,
} from './builds.js';
import { type Build, fail, interrupted, succeed, type Template } from './catalog.js';
import { archiveName, type Recipe } from './dockerfile.js';
import type { FileCatalog } from './file-catalog.js';
import { explain, type Job, runBuild } from './run-build.js';
import { Uploads } from './uploads.js';

/** One machine's builds, which wait in memory and keep their files in the catalogue's directories. */
export class LocalBuilds extends Builds<FileCatalog> {
  readonly #turns = new Semaphore(maxRunning);
  readonly #jobs = new Map<Build, { job: Job; done: Promise<void> }>();

  uploadsOf(template: Template): Uploads {
    return new Uploads(this.catalog.dirOf(template));
  }

  async stateOf(_template: Template, build: Build): Promise<Pick<Build, 'status' | 'reason'>> {
    const { status, reason } = build;
    if (status !== 'building') await this.#jobs.get(build)?.done;
    return { status, reason };
  }

  async logOf(template: Template, build: Build): Promise<LogEntry[]> {
    const running = this.#jobs.get(build)?.job.log.entries;
    return running ?? BuildLog.read(join(this.catalog.dirOf(template, build), 'log.json'));
  }

  close(): Promise<void> {
    return this.stop([...this.#jobs.keys()], interrupted);
  }

  protected checkQueue(): void {
    if (this.#jobs.size >= maxRunning + maxQueued) throw queueIsFull();
  }

  protected async enqueue(order: Order): Promise<void> {
    const { template, build } = order;
    if (build.status === 'waiting') this.checkQueue();
    markBuilding(template, build.id);
    const dir = this.catalog.dirOf(template, build);
    const job: Job = { ...order, dir, log: new BuildLog(), stop: new AbortController(), step: 'base' };
    if (this.#jobs.size >= maxRunning) job.log.add('info', 'Waiting for other builds to end');
    const preparing = this.#prepare(order, dir);
    this.#jobs.set(build, { job, done: this.#run(job, preparing) });
    await ended(preparing);
  }

  protected async recipeOf({ template, build }: BuildOf): Promise<Recipe> {
    return JSON.parse(await readFile(join(this.catalog.dirOf(template, build), 'recipe.json'), 'utf8'));
  }

  protected async stop(builds: readonly Build[], why: string): Promise<void> {
    const running = builds.flatMap((build) => this.#jobs.get(build) ?? []);
    for (const { job } of running) job.stop.abort(why);
    await Promise.all(running.map(({ done }) => done));
  }

  protected removeFiles(template: Template, build: Build): Promise<void> {
    return rm(this.catalog.dirOf(template, build), { recursive: true, force: true });
  }

  async #prepare({ template, recipe, archives }: Order, dir: string): Promise<void> {
    await this.catalog.save(template);
    await makeDirectory(dir);
    for (const { index, from } of archives) {
      const source =
        typeof from === 'string'
          ? this.uploadsOf(template).pathOf(from)
          : join(this.catalog.dirOf(from.template, from.build), archiveName(index));
      await link(source, join(dir, archiveName(index)));
    }
    await writeFile(join(dir, 'recipe.json'), JSON.stringify(recipe), { mode: privateFile, flush: true });
  }

  async #run(job: Job, preparing: Promise<void>): Promise<void> {
    const { template, build, translation, log, stop } = job;
    try {
      await preparing;
      await this.#turns.run(() => runBuild(this.context.daemon, job), stop.signal);
      log.add('info', 'The template is ready');
      succeed(template, build, translation.defaults);
    } catch (error) {
      const reason = explain(job, error as Error);
      log.add('error', reason.message);
      fail(build, reason);
    }
    await this.catalog.save(template).catch(reporting("saving a template's record"));
    await log.save(join(job.dir, 'log.json')).catch(reporting("saving a build's log"));
    this.#jobs.delete(build);
  }
}
