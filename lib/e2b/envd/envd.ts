import type { IncomingMessage } from 'node:http';
import { ApiError } from '../context.js';
import { guestFailure, notOffered } from '../failures.js';
import { type Exchange, splitUrl } from '../http.js';
import { isPaused, MissingSandbox } from '../sandboxes.js';
import type { Services } from '../services.js';
import { download } from './download.js';
import { filesystem, filesystemStreams } from './filesystem.js';
import { Filesystem } from './generated/filesystem_pb.js';
import { Process } from './generated/process_pb.js';
import { type Guest, userIn } from './guest.js';
import { processes, processStreams } from './processes.js';
import { Rpcs } from './rpcs.js';
import { Signatures } from './signatures.js';
import { upload } from './upload.js';
import { Watchers } from './watchers.js';

const plainRoutes = ['GET /health', 'GET /files', 'POST /files'];

/** What the SDKs ask of envd, the daemon in E2B's guests. Here the gateway answers in its place. */
export class Envd {
  readonly #services: Services;
  readonly #signatures: Signatures;
  readonly #watchers: Watchers;
  readonly #rpcs: Rpcs;

  constructor(services: Services) {
    this.#services = services;
    this.#signatures = new Signatures(services);
    this.#watchers = new Watchers(services.streams);
    const streams = [...processStreams(services), ...filesystemStreams(services)];
    this.#rpcs = new Rpcs(services, streams, (router) =>
      router.service(Process, processes(services)).service(Filesystem, filesystem(services, this.#watchers)),
    );
  }

  routeOf(request: IncomingMessage): string | undefined {
    const [path] = splitUrl(request);
    const route = `${request.method} ${path}`;
    return plainRoutes.includes(route) || (request.method === 'POST' && this.#rpcs.has(path))
      ? route
      : undefined;
  }

  async serve(named: string | undefined, exchange: Exchange): Promise<void> {
    const { tokens, sandboxes, streams } = this.#services;
    const { request, response, signal } = exchange;
    const [path, search] = splitUrl(request);
    const route = this.routeOf(request);
    if (!route) throw notOffered(`${request.method} ${path.slice(0, 200)}`, 'See docs/e2b.md.');
    const opened = tokens.openedBy(request.headers['x-access-token']);
    const query = new URLSearchParams(search);
    const isRead = request.method === 'GET';

    let id = named === undefined || named === opened ? opened : undefined;
    if (path === '/health') id = named ?? opened;
    else if (!id && path === '/files' && query.has('signature')) {
      id = await this.#signatures.sandboxFor(named, isRead ? 'read' : 'write', query);
    }
    if (id === undefined) {
      throw new ApiError(
        401,
        "X-Access-Token is missing, or is not this sandbox's. Get it with Sandbox.connect.",
      );
    }

    try {
      if (path === '/health') {
        if (isPaused(await sandboxes.get(id, signal))) throw new MissingSandbox(id);
        return void response.writeHead(204).end();
      }
      const notes = await sandboxes.notes(id, signal);
      // A signature covers the name in the query, and no header.
      const user = path === '/files' ? query.get('username') : userIn(request.headers.authorization);
      const guest: Guest = { id, notes, user: user || notes.user };
      if (path !== '/files') return await this.#rpcs.serve(path, guest, exchange);
      streams.hold(signal);
      await (isRead ? download : upload)(this.#services, guest, query.get('path') ?? '', exchange);
    } catch (error) {
      throw guestFailure(id, error);
    }
  }

  close(): void {
    this.#watchers.close();
  }
}
