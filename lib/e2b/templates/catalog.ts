// The templates that were built through the gateway. Their images are snapshots, which the daemon keeps.
import { randomBytes, randomUUID } from 'node:crypto';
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

/** The records of templates: in files for one machine, and in the database for a fleet. */
export interface Catalog {
  count(): Promise<number>;
  /** Newest first. */
  list(): Promise<Template[]>;
  find(nameOrId: string): Promise<Template | undefined>;
  /** Gives the template of that name, which is new if need be. */
  add(name: string): Promise<Template>;
  /** Edits the latest record durably, and leaves it in `template`. `edit` may run again. A removed one stays so. */
  change(template: Template, edit: (latest: Template) => void): Promise<void>;
  remove(template: Template): Promise<void>;
}

export function now(): string {
  return new Date().toISOString();
}

export function newTemplate(name: string): Template {
  return { id: randomBytes(10).toString('hex'), name, createdAt: now(), builds: [] };
}

export function newBuild(request: Pick<Build, 'tags' | 'cpuCount' | 'memoryMB' | 'diskMB'>): Build {
  return { id: randomUUID(), status: 'waiting', createdAt: now(), ...request };
}

export function fail(build: Build, reason: Build['reason']): void {
  Object.assign(build, { status: 'error', reason, tags: [], finishedAt: now() });
}

export function succeed(template: Template, build: Build, defaults: Defaults): void {
  Object.assign(build, { status: 'ready', defaults, finishedAt: now() });
  moveTags(template, build.tags, build);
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
