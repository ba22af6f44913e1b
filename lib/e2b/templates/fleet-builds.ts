import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { report, reporting } from '../../base/diagnostics.js';
import { hasCode, unless } from '../../base/errors.js';
import { makeDirectory } from '../../base/make-directory.js';
import { linkSignals } from '../../base/scope.js';
import { ended } from '../../base/waiting.js';
import { askShelf, type BuildJob } from '../../fleet/calls.js';
import type { Context } from '../context.js';
import { BuildLog, type LogEntry } from './build-log.js';
import {
  type BuildOf,
  Builds,
  markBuilding,
  maxQueued,
  maxRunning,
  type Order,
  queueIsFull,
  wasDeleted,
} from './builds.js';
import { type Build, fail, interrupted, snapshotOf, succeed, type Template } from './catalog.js';
import { archiveName, type Recipe, translate } from './dockerfile.js';
import type { FleetCatalog } from './fleet-catalog.js';
import { FleetFiles, gone, uploadPath } from './fleet-files.js';
import { explain, type Job, runBuild } from './run-build.js';

interface Plan {
  recipe: Recipe;
  noCache: boolean;
}

const pollMs = 1000;
/** A host writes a build's log each second. After this long without that, the build counts as failed. */
const silentMs = 60_000;

/** A fleet's builds. Any gateway queues one, and the first with a free turn runs it on its own host. */
export class FleetBuilds extends Builds<FleetCatalog> {
  readonly #closing = new AbortController();
  readonly #running = new Set<Promise<void>>();
  readonly #dir: string;
  readonly #taking: Promise<void>;

  constructor(context: Context, catalog: FleetCatalog) {
    super(context, catalog);
    this.#dir = join(context.settings.dir, 'gateway', 'builds');
    this.#taking = this.#keepTaking();
  }

  uploadsOf({ id }: Template): FleetFiles {
    return new FleetFiles(this.context.daemon, id);
  }

  async stateOf(template: Template, build: Build): Promise<Pick<Build, 'status' | 'reason'>> {
    const log =
      build.status === 'building' ? await this.uploadsOf(template).read(`${build.id}/log`) : undefined;
    if (!log || log.ageMs < silentMs) return build;
    return (await this.#finish(template, build.id, (own) => fail(own, { message: interrupted }))) ?? build;
  }

  async logOf(template: Template, { id }: Build): Promise<LogEntry[]> {
    return (await this.uploadsOf(template).read<LogEntry[]>(`${id}/log`))?.value ?? [];
  }

  async close(): Promise<void> {
    this.#closing.abort(interrupted);
    await this.#taking;
    await Promise.all(this.#running);
  }

  protected async checkQueue(): Promise<void> {
    if ((await askShelf(this.context.daemon, 'counts', {})).queuedBuilds >= maxQueued) throw queueIsFull();
  }

  protected async enqueue({ template, build: { id }, recipe, noCache, archives }: Order): Promise<void> {
    await this.checkQueue();
    await this.catalog.change(template, (latest) => markBuilding(latest, id));
    const files = this.uploadsOf(template);
    try {
      for (const { index, from } of archives) {
        const path = `${id}/${archiveName(index)}`;
        if (typeof from === 'string') await files.link(files, uploadPath(from), path);
        else await files.link(this.uploadsOf(from.template), `${from.build.id}/${archiveName(index)}`, path);
      }
      await files.write(`${id}/plan`, { recipe, noCache } satisfies Plan);
      await askShelf(this.context.daemon, 'queueBuild', { template: template.id, build: id });
    } catch (error) {
      await this.#finish(template, id, (build) => fail(build, { message: (error as Error).message }));
      throw error;
    }
  }

  protected async recipeOf({ template, build }: BuildOf): Promise<Recipe> {
    return (await this.#planOf(template, build)).recipe;
  }

  /** The host that runs one sees within a second that its record has gone. */
  protected async stop(): Promise<void> {}

  protected removeFiles(template: Template, { id }: Build): Promise<void> {
    return this.uploadsOf(template).remove(`${id}/`);
  }

  async #planOf(template: Template, { id }: Build): Promise<Plan> {
    return ((await this.uploadsOf(template).read<Plan>(`${id}/plan`)) ?? gone(`${id}/plan`)).value;
  }

  async #keepTaking(): Promise<void> {
    const { signal } = this.#closing;
    await rm(this.#dir, { recursive: true, force: true }).catch(reporting('clearing earlier builds'));
    for (; !signal.aborted; await ended(sleep(pollMs, undefined, { signal }))) {
      if (this.#running.size >= maxRunning) continue;
      const taken = await askShelf(this.context.daemon, 'takeBuild', {}, { signal }).catch((error) => {
        if (!hasCode(error, 'CLOSED', 'ABORTED')) report('asking for a build', error);
      });
      if (!taken?.job) continue;
      const running: Promise<void> = this.#run(taken.job)
        .catch(reporting('running a build'))
        .finally(() => this.#running.delete(running));
      this.#running.add(running);
    }
  }

  async #run(queued: BuildJob): Promise<void> {
    const { daemon, settings } = this.context;
    const template = await this.catalog.find(queued.template);
    const build = template?.builds.find(({ id, status }) => id === queued.build && status === 'building');
    const log = new BuildLog();
    const saveLog = (own: Template): Promise<void> =>
      this.uploadsOf(own).write(`${queued.build}/log`, log.entries);
    if (template && build) await saveLog(template);
    // Until here the queue would give it to another host. From here on, a silent log fails it.
    await askShelf(daemon, 'acceptBuild', { job: queued.id });
    if (!template || !build) return;

    using stop = linkSignals(this.#closing.signal);
    const [dir, done] = [join(this.#dir, build.id), new AbortController()];
    const beat = async (): Promise<void> => {
      const latest = (await this.catalog.find(template.id))?.builds.find(({ id }) => id === build.id);
      if (latest?.status === 'building') await saveLog(template);
      else stop.abort(wasDeleted);
    };
    const beating = (async (): Promise<void> => {
      while (await sleep(pollMs, true, done).catch(() => false))
        await beat().catch(unless('CLOSED')).catch(reporting("saving a build's log"));
    })();
    let job: Job | undefined;
    let outcome: (own: Build, latest: Template) => void;
    try {
      const { recipe, noCache } = await this.#planOf(template, build);
      const translation = translate(recipe, settings.images ?? {});
      job = { template, build, recipe, translation, noCache, dir, log, stop, step: 'base' };
      await makeDirectory(dir);
      for (const [index, { type }] of recipe.steps.entries()) {
        const name = archiveName(index);
        if (type === 'COPY')
          await this.uploadsOf(template).download(`${build.id}/${name}`, join(dir, name), stop.signal);
      }
      await runBuild(daemon, job);
      log.add('info', 'The template is ready');
      outcome = (own, latest) => succeed(latest, own, translation.defaults);
    } catch (error) {
      const reason = job ? explain(job, error as Error) : { message: (error as Error).message };
      log.add('error', reason.message);
      outcome = (own) => fail(own, reason);
    }
    done.abort();
    await beating;
    await rm(dir, { recursive: true, force: true });
    await saveLog(template);
    const finished = await this.#finish(template, build.id, outcome);
    if (finished?.status === 'ready') return;
    await daemon.call('deleteSnapshot', { snapshot: snapshotOf(template, build) }).catch(unless('NOT_FOUND'));
    if (!finished) await this.removeFiles(template, build);
  }

  /** Only the first outcome counts. Gives the build as it is then, unless it was deleted. */
  async #finish(
    template: Template,
    id: string,
    outcome: (build: Build, latest: Template) => void,
  ): Promise<Build | undefined> {
    const buildIn = (latest?: Template): Build | undefined => latest?.builds.find((build) => build.id === id);
    await this.catalog.change(template, (latest) => {
      const build = buildIn(latest);
      if (build?.status === 'building') outcome(build, latest);
    });
    return buildIn(await this.catalog.find(template.id));
  }
}
