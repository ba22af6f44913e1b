// Names and tags, lists, and deletion.
import type { FastifyInstance } from 'fastify';
import { ApiError, type Context } from '../context.js';
import { pageOf, paging } from '../rest/paging.js';
import { envdVersion } from '../rest/views.js';
import type { Builds } from './builds.js';
import { type Build, findBuild, moveTags, type Template } from './catalog.js';
import { findReady, findSnapshot, missing } from './references.js';
import * as requests from './requests.js';

interface Path {
  Params: { id: string };
}

export function addNameRoutes(app: FastifyInstance, context: Context, builds: Builds): void {
  const { catalog } = builds;

  /** For what a plain snapshot lacks. */
  async function templateOf(name: string): Promise<Template> {
    const template = await catalog.find(name);
    if (template) return template;
    if (!(await findSnapshot(context, name))) throw missing(name);
    const message = `${JSON.stringify(name)} is a snapshot or an image of "vmfork build", which has no builds or tags. Use it under its name.`;
    throw new ApiError(400, message);
  }

  app.get<Path>('/templates/aliases/:id', async ({ params: { id } }) => {
    // Harbor asks for the id of a template whose first build is under way.
    const template = await catalog.find(id);
    const isKnown = template?.builds.some(({ status }) => status === 'ready' || status === 'building');
    return {
      templateID: isKnown ? template?.id : (await findReady(context, catalog, id)).templateID,
      public: false,
    };
  });

  app.get<Path>('/templates/:id/tags', async ({ params: { id } }) => {
    if (!(await catalog.find(id)) && (await findSnapshot(context, id))) return [];
    const template = await templateOf(id);
    return [...new Set(template.builds.flatMap(({ tags }) => tags))].flatMap((tag) => {
      const build = findBuild(template, tag);
      return build ? { tag, buildID: build.id, createdAt: build.createdAt } : [];
    });
  });

  app.post('/templates/tags', async (request, reply) => {
    const { target, tags } = requests.tagAssignment.parse(request.body);
    const [name, tag = requests.defaultTag] = requests.splitReference(target);
    let buildID: string | undefined;
    await catalog.change(await templateOf(name), (template) => {
      const build = findBuild(template, tag);
      if (build?.status !== 'ready') throw missing(target, build);
      if (new Set([...build.tags, ...tags]).size > requests.maxTags) {
        throw new ApiError(400, `A build can have at most ${requests.maxTags} tags. Remove some.`);
      }
      moveTags(template, tags, build);
      buildID = build.id;
    });
    return reply.code(201).send({ tags, buildID });
  });

  app.delete('/templates/tags', async (request, reply) => {
    const { name, tags } = requests.tagRemoval.parse(request.body);
    await catalog.change(await templateOf(name), (template) => {
      for (const build of template.builds) build.tags = build.tags.filter((tag) => !tags.includes(tag));
    });
    return reply.code(204).send();
  });

  app.delete<Path>('/templates/:id', async ({ params: { id } }, reply) => {
    const [name, tag] = requests.splitReference(id);
    const template = await catalog.find(name);
    const build = template && tag !== undefined && findBuild(template, tag);
    if (template && build) await builds.remove(template, [build]);
    else if (template && tag === undefined) {
      // Another build may have been asked for meanwhile.
      while (template.builds.length > 0) await builds.remove(template, [...template.builds]);
      await catalog.remove(template);
    } else {
      const [snapshot] = (await findSnapshot(context, id)) ?? [];
      if (snapshot === undefined) throw missing(id);
      await context.daemon.call('deleteSnapshot', { snapshot });
    }
    return reply.code(204).send();
  });

  app.get('/templates', async () => (await catalog.list()).flatMap(listed));
  app.get('/v2/templates', async ({ query }, reply) =>
    pageOf(await catalog.list(), keyOf, paging.parse(query), reply).flatMap(listed),
  );

  app.get<Path>('/v2/templates/:id', async ({ params: { id } }) => {
    const template = await templateOf(id);
    const build = findBuild(template, requests.defaultTag);
    return {
      ...describe(template),
      ...(build?.status === 'ready' && { defaultBuild: describeBuild(build) }),
    };
  });

  app.get<Path>('/templates/:id/builds', async ({ params: { id }, query }, reply) => {
    const { statuses, tags } = requests.buildFilter.parse(query);
    const chosen = (await templateOf(id)).builds
      .filter((build) => statuses?.includes(build.status) ?? true)
      .filter((build) => tags?.some((tag) => build.tags.includes(tag)) ?? true);
    return pageOf(chosen, keyOf, paging.parse(query), reply).map(describeBuild);
  });
}

function keyOf({ createdAt, id }: Template | Build): string {
  return `${createdAt} ${id}`;
}

function listed(template: Template): object[] {
  const build = findBuild(template, requests.defaultTag) ?? template.builds.at(-1);
  return build ? [{ ...describeBuild(build), ...describe(template), aliases: [template.name] }] : [];
}

function describe({ id, name, createdAt, builds }: Template): object {
  const last = builds.at(-1);
  return {
    ...{ templateID: id, names: [name], public: false, isDefault: false, createdAt, createdBy: null },
    ...{ updatedAt: last?.finishedAt ?? last?.createdAt ?? createdAt, lastSpawnedAt: null, spawnCount: 0 },
    ...{ buildCount: builds.length, buildStatus: last?.status ?? 'waiting' },
  };
}

function describeBuild({
  id,
  status,
  tags,
  cpuCount,
  memoryMB,
  diskMB,
  createdAt,
  finishedAt,
}: Build): object {
  return {
    ...{ buildID: id, status, tags, cpuCount, memoryMB, diskSizeMB: diskMB, envdVersion },
    ...{ createdAt, finishedAt, updatedAt: finishedAt ?? createdAt },
  };
}
