// The life of a build: asked for, started, and at last removed. A subclass queues and runs it.
import { unless } from '../../base/errors.js';
import { ApiError, type Context } from '../context.js';
import type { LogEntry } from './build-log.js';
import { type Build, type Catalog, snapshotOf, type Template } from './catalog.js';
import { type Recipe, type Translation, translate } from './dockerfile.js';
import { extend, parentOf } from './recipes.js';
import type { BuildStart } from './requests.js';
import type { UploadStore } from './uploads.js';

export interface BuildOf {
  template: Template;
  build: Build;
}

/** A build that has been checked. */
export interface Order extends BuildOf {
  recipe: Recipe;
  translation: Translation;
  noCache: boolean;
  /** For each COPY step, its upload or else the build that it is inherited from. */
  archives: { index: number; from: string | BuildOf }[];
}

export const maxRunning = 2;
export const maxQueued = 64;
const maxTemplates = 10_000;
const maxBuildsOfOne = 256;
const untaggedMs = 24 * 3_600_000;

export abstract class Builds<Records extends Catalog = Catalog> {
  readonly catalog: Records;
  protected readonly context: Context;

  constructor(context: Context, catalog: Records) {
    this.context = context;
    this.catalog = catalog;
  }

  abstract uploadsOf(template: Template): UploadStore;
  /** A client hears of a build's end only once that would outlast a crash. */
  abstract stateOf(template: Template, build: Build): Promise<Pick<Build, 'status' | 'reason'>>;
  abstract logOf(template: Template, build: Build): Promise<LogEntry[]>;
  abstract close(): Promise<void>;
  protected abstract checkQueue(): Promise<void> | void;
  protected abstract enqueue(order: Order): Promise<void>;
  protected abstract recipeOf(parent: BuildOf): Promise<Recipe>;
  protected abstract stop(builds: readonly Build[], why: string): Promise<void>;
  protected abstract removeFiles(template: Template, build: Build): Promise<void>;

  /** Gives the template of that name, which is new if need be. */
  async add(name: string, build: Build): Promise<Template> {
    const { catalog } = this;
    await this.checkQueue();
    const earlier = await catalog.find(name);
    if (earlier) await this.#prune(earlier);
    const known = await catalog.find(name);
    if (!known && (await catalog.count()) >= maxTemplates) {
      throw new ApiError(400, `The server has ${maxTemplates} templates, which is its limit. Delete some.`);
    }
    const template = known ?? (await catalog.add(name));
    await catalog.change(template, ({ builds }) => {
      if (builds.length >= maxBuildsOfOne) {
        const message = `The template has ${maxBuildsOfOne} builds, which is its limit. Delete it, or use another name.`;
        throw new ApiError(400, message);
      }
      builds.push(build);
    });
    return template;
  }

  /** Resolves once the build is queued. */
  async start(template: Template, build: Build, request: BuildStart): Promise<void> {
    const parent = await parentOf(this.context, this.catalog, request);
    const recipe = extend(parent && (await this.recipeOf(parent)), build, request);
    const translation = translate(recipe, this.context.settings.images ?? {});
    const uploads = this.uploadsOf(template);
    for (const [index, { type, filesHash }] of (request.steps ?? []).entries()) {
      if (type !== 'COPY' || (filesHash && (await uploads.has(filesHash)))) continue;
      throw new ApiError(400, `The files of step ${index + 1} (COPY) were not uploaded. Upload them first.`);
    }
    const archives = recipe.steps.flatMap(({ type }, index) =>
      type === 'COPY'
        ? { index, from: request.steps?.[index - recipe.inherited]?.filesHash ?? (parent as BuildOf) }
        : [],
    );
    const noCache = Boolean(request.force) && !parent;
    await this.enqueue({ template, build, recipe, translation, noCache, archives });
  }

  /** Sandboxes that were made from them run on. */
  async remove(template: Template, builds: readonly Build[]): Promise<void> {
    if (builds.length === 0) return;
    await this.stop(builds, wasDeleted);
    const { daemon } = this.context;
    const own = new Set(builds.map((build) => snapshotOf(template, build)));
    for (const { name } of await daemon.call('listSnapshots', {})) {
      // What follows an @ names the same image on another machine.
      if (!name || !own.has(name.replace(/@[^@]*$/, ''))) continue;
      await daemon.call('deleteSnapshot', { snapshot: name }).catch(unless('NOT_FOUND'));
    }
    await this.catalog.change(template, (latest) => {
      latest.builds = latest.builds.filter(({ id }) => !builds.some((build) => build.id === id));
    });
    for (const build of builds) await this.removeFiles(template, build);
  }

  async #prune(template: Template): Promise<void> {
    const before = Date.now() - untaggedMs;
    const isStale = ({ status, tags, createdAt, finishedAt = createdAt }: Build): boolean =>
      (status === 'waiting' || (status !== 'building' && tags.length === 0)) &&
      Date.parse(finishedAt) < before;
    await this.remove(template, template.builds.filter(isStale));
    await this.uploadsOf(template).removeOlderThan(before);
  }
}

export const wasDeleted = 'The build was deleted.';

export function markBuilding({ builds }: Template, id: string): void {
  const build = builds.find((each) => each.id === id);
  if (build?.status !== 'waiting')
    throw new ApiError(409, `The build ${id} has been started already. Ask for a new one.`);
  build.status = 'building';
}

/** Harbor knows these words, and waits on them. */
export function queueIsFull(): ApiError {
  return new ApiError(
    429,
    'The server has the maximum number of concurrent builds. Try again when one has ended.',
  );
}
