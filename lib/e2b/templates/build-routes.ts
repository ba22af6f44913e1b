// The requests of a build, in the order in which the SDKs make them.
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { Semaphore } from '../../base/waiting.js';
import { ApiError, type Context } from '../context.js';
import type { Builds } from './builds.js';
import { type Build, newBuild, type Template } from './catalog.js';
import { missing } from './references.js';
import * as requests from './requests.js';
import { checkGrant, type Grant, grantUpload } from './uploads.js';

interface BuildPath {
  Params: { id: string; build: string };
}

interface FilesPath {
  Params: { id: string; hash: string };
  Querystring: Partial<Grant>;
}

const defaultCpus = 2;
const defaultMemoryMB = 1024;
const defaultDiskMB = 32_768;
const uploadsAtOnce = 8;
const silentUploadMs = 60_000;

export function addBuildRoutes(app: FastifyInstance, context: Context, builds: Builds): void {
  const { catalog } = builds;
  const { secret } = context.settings;
  const uploading = new Semaphore(uploadsAtOnce);

  async function templateOf(id: string): Promise<Template> {
    const template = await catalog.find(id);
    if (!template) throw missing(id);
    return template;
  }

  async function buildOf({ params }: FastifyRequest<BuildPath>): Promise<[Template, Build]> {
    const template = await catalog.find(params.id);
    const build = template?.builds.find(({ id }) => id === params.build);
    if (template && build) return [template, build];
    throw new ApiError(404, 'That build was not found. It may have been deleted, so build again.');
  }

  app.post('/v3/templates', async (request, reply) => {
    const body = requests.buildRequest.parse(request.body);
    const [name, tag] = requests.splitReference(body.name ?? body.alias ?? '');
    const given = [...(tag === undefined ? [] : [requests.tag.parse(tag)]), ...(body.tags ?? [])];
    const tags = given.length > 0 ? [...new Set(given)] : [requests.defaultTag];
    const build = newBuild({
      tags,
      cpuCount: body.cpuCount ?? defaultCpus,
      memoryMB: body.memoryMB ?? defaultMemoryMB,
      // The disk is thin, and starts empty but for its own tables.
      diskMB: Math.max(defaultDiskMB, Math.ceil((body.minFreeDiskMb ?? 0) * 1.1)),
    });
    const template = await builds.add(requests.templateName.parse(name), build);
    const names = [template.name];
    reply.code(202);
    return { templateID: template.id, buildID: build.id, public: false, names, aliases: names, tags };
  });

  app.get<FilesPath>('/templates/:id/files/:hash', async (request, reply) => {
    const [template, hash] = [
      await templateOf(request.params.id),
      requests.filesHash.parse(request.params.hash),
    ];
    const scheme = request.headers['x-forwarded-proto'] === 'https' ? 'https' : request.protocol;
    const query = new URLSearchParams({ ...grantUpload(secret, template.id, hash) });
    const url = `${scheme}://${request.host}/templates/${template.id}/files/${hash}?${query}`;
    reply.code(201);
    return { present: await builds.uploadsOf(template).has(hash), url };
  });

  app.register(async (raw) => {
    raw.removeAllContentTypeParsers();
    raw.addContentTypeParser('*', (_request, _body, done) => done(null));
    raw.put<FilesPath>('/templates/:id/files/:hash', { config: { needsNoKey: true } }, async (request) => {
      const { id, hash } = request.params;
      checkGrant(secret, id, hash, request.query);
      const uploads = builds.uploadsOf(await templateOf(id));
      const bytes = Number(request.headers['content-length'] ?? 0);
      await uploading.run(() => uploads.receive(hash, whileSending(request.raw), bytes));
      return {};
    });
  });

  app.post<BuildPath>('/v2/templates/:id/builds/:build', async (request, reply) => {
    await builds.start(...(await buildOf(request)), requests.buildStart.parse(request.body));
    return reply.code(202).send();
  });

  app.get<BuildPath>('/templates/:id/builds/:build/status', async (request) => {
    const [template, build] = await buildOf(request);
    const { logsOffset, limit } = requests.logQuery.parse(request.query);
    const { status, reason } = await builds.stateOf(template, build);
    const logEntries = (await builds.logOf(template, build)).slice(logsOffset, logsOffset + limit);
    return { templateID: template.id, buildID: build.id, status, logs: [], logEntries, reason };
  });
}

/** A client that falls silent would otherwise keep its turn for ever. */
async function* whileSending(body: FastifyRequest['raw']): AsyncGenerator<Buffer> {
  const timer = setTimeout(() => body.destroy(), silentUploadMs);
  try {
    for await (const chunk of body) {
      timer.refresh();
      yield chunk;
    }
  } finally {
    clearTimeout(timer);
  }
}
