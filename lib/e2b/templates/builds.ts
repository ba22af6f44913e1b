// The life of a build: asked for, started, queued, run, and at last removed.
import { link, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { reporting } from '../../base/diagnostics.js';
import { unless } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { ended, Semaphore } from '../../base/waiting.js';
import { ApiError, type Context } from '../context.js';
import { BuildLog, type LogEntry } from './build-log.js';
import {
  type Build,
  type Catalog,
  fail,
  interrupted,
  moveTags,
  now,
  snapshotOf,
  type Template,
} from './catalog.js';
import { archiveName, translate } from './dockerfile.js';
import { recipeFor, saveRecipe } from './recipes.js';
import type { BuildStart } from './requests.js';
import { explain, type Job, runBuild } from './run-build.js';
import { Uploads } from './uploads.js';

const maxRunning = 2;
const maxQueued = 64;
const maxTemplates = 10_000;
const maxBuildsOfOne = 256;
const untaggedMs = 24 * 3_600_000;

export class Builds {
  readonly #context: Context;
  readonly #catalog: Catalog;
  readonly #turns = new Semaphore(maxRunning);
  readonly #jobs = new Map<Build, { job: Job; done: Promise<void> }>();

  constructor(context: Context, catalog: Catalog) {
    this.#context = context;
    this.#catalog = catalog;
  }

  /** Gives the template of that name, which is new if need be. */
  async add(name: string, build: Build): Promise<Template> {
    this.#checkQueue();
    const earlier = this.#catalog.find(name);
    if (earlier) await this.#prune(earlier);
    const known = this.#catalog.find(name);
    if (!known && this.#catalog.size >= maxTemplates) {
      throw new ApiError(400, `The server has ${maxTemplates} templates, which is its limit. Delete some.`);
    }
    const template = known ?? this.#catalog.add(name);
    if (template.builds.length >= maxBuildsOfOne) {
      const message = `The template has ${maxBuildsOfOne} builds, which is its limit. Delete it, or use another name.`;
      throw new ApiError(400, message);
    }
    template.builds.push(build);
    await this.#catalog.save(template);
    return template;
  }

  /** Resolves once the build is queued. */
  async start(template: Template, build: Build, request: BuildStart): Promise<void> {
    const [recipe, parentDir] = await recipeFor(this.#context, this.#catalog, build, request);
    const translation = translate(recipe, this.#context.settings.images ?? {});
    const uploads = new Uploads(this.#catalog.dirOf(template));
    for (const [index, { type, filesHash }] of (request.steps ?? []).entries()) {
      if (type !== 'COPY' || (filesHash && (await uploads.has(filesHash)))) continue;
      throw new ApiError(400, `The files of step ${index + 1} (COPY) were not uploaded. Upload them first.`);
    }
    if (build.status !== 'waiting' || !template.builds.includes(build)) {
      throw new ApiError(409, `The build ${build.id} has been started already. Ask for a new one.`);
    }
    this.#checkQueue();
    build.status = 'building';
    const job: Job = {
      ...{ template, build, recipe, translation, dir: this.#catalog.dirOf(template, build) },
      ...{ log: new BuildLog(), stop: new AbortController(), step: 'base' },
      noCache: Boolean(request.force) && parentDir === undefined,
    };
    if (this.#jobs.size >= maxRunning) job.log.add('info', 'Waiting for other builds to end');
    const preparing = this.#prepare(job, request, parentDir);
    this.#jobs.set(build, { job, done: this.#run(job, preparing) });
    await ended(preparing);
  }

  /** A client hears of a build's end only once that would outlast a crash. */
  async stateOf(build: Build): Promise<Pick<Build, 'status' | 'reason'>> {
    const { status, reason } = build;
    if (status !== 'building') await this.#jobs.get(build)?.done;
    return { status, reason };
  }

  async logOf(template: Template, build: Build): Promise<LogEntry[]> {
    const running = this.#jobs.get(build)?.job.log.entries;
    return running ?? BuildLog.read(join(this.#catalog.dirOf(template, build), 'log.json'));
  }

  /** Sandboxes that were made from them run on. */
  async remove(template: Template, builds: readonly Build[]): Promise<void> {
    if (builds.length === 0) return;
    await this.#stop(builds, 'The build was deleted.');
    const { daemon } = this.#context;
    const own = new Set(builds.map((build) => snapshotOf(template, build)));
    for (const { name } of await daemon.call('listSnapshots', {})) {
      // What follows an @ names the same image on another machine.
      if (!name || !own.has(name.replace(/@[^@]*$/, ''))) continue;
      await daemon.call('deleteSnapshot', { snapshot: name }).catch(unless('NOT_FOUND'));
    }
    template.builds = template.builds.filter((build) => !builds.includes(build));
    await this.#catalog.save(template);
    for (const build of builds)
      await rm(this.#catalog.dirOf(template, build), { recursive: true, force: true });
  }

  close(): Promise<void> {
    return this.#stop([...this.#jobs.keys()], interrupted);
  }

  async #stop(builds: readonly Build[], why: string): Promise<void> {
    const running = builds.flatMap((build) => this.#jobs.get(build) ?? []);
    for (const { job } of running) job.stop.abort(why);
    await Promise.all(running.map(({ done }) => done));
  }

  /** Harbor knows these words, and waits on them. */
  #checkQueue(): void {
    if (this.#jobs.size < maxRunning + maxQueued) return;
    throw new ApiError(
      429,
      'The server has the maximum number of concurrent builds. Try again when one has ended.',
    );
  }

  async #prune(template: Template): Promise<void> {
    const before = Date.now() - untaggedMs;
    const isStale = ({ status, tags, createdAt, finishedAt = createdAt }: Build): boolean =>
      (status === 'waiting' || (status !== 'building' && tags.length === 0)) &&
      Date.parse(finishedAt) < before;
    await this.remove(template, template.builds.filter(isStale));
    await new Uploads(this.#catalog.dirOf(template)).removeOlderThan(before);
  }

  async #prepare({ template, recipe, dir }: Job, request: BuildStart, parentDir = ''): Promise<void> {
    await this.#catalog.save(template);
    await makeDirectory(dir);
    const uploads = new Uploads(this.#catalog.dirOf(template));
    for (const [index, { type }] of recipe.steps.entries()) {
      if (type !== 'COPY') continue;
      const hash = request.steps?.[index - recipe.inherited]?.filesHash;
      await link(
        hash ? uploads.pathOf(hash) : join(parentDir, archiveName(index)),
        join(dir, archiveName(index)),
      );
    }
    await saveRecipe(dir, recipe);
  }

  async #run(job: Job, preparing: Promise<void>): Promise<void> {
    const { template, build, translation, log, stop } = job;
    try {
      await preparing;
      await this.#turns.run(() => runBuild(this.#context.daemon, job), stop.signal);
      log.add('info', 'The template is ready');
      Object.assign(build, { status: 'ready', defaults: translation.defaults, finishedAt: now() });
      moveTags(template, build.tags, build);
    } catch (error) {
      const reason = stop.signal.aborted
        ? { message: String(stop.signal.reason) }
        : explain(job, error as Error);
      log.add('error', reason.message);
      fail(build, reason);
    }
    await this.#catalog.save(template).catch(reporting("saving a template's record"));
    await log.save(join(job.dir, 'log.json')).catch(reporting("saving a build's log"));
    this.#jobs.delete(build);
  }
}
