// The snapshots that the SDKs make. They are deleted as templates are.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { ArgsOf, ResultOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import type { Services } from '../services.js';
import { resolveTemplate } from '../templates/index.js';
import { answering, type Call, checkKeepsMemory, fields } from './calls.js';
import { pageOf, paging } from './paging.js';

type Snapshot = ResultOf<'getSnapshot'>;

const taking = fields({ name: z.string().min(1).max(255), memory: z.boolean() });
const listing = paging.extend({ sandboxID: z.string().optional(), name: z.string().optional() });
const source = z.object({ sandboxID: z.string() });

export function registerSnapshots(app: FastifyInstance, services: Services): void {
  app.post(
    '/sandboxes/:id/snapshots',
    answering(201, (call) => take(services, call)),
  );
  app.get(
    '/snapshots',
    answering(200, (call) => list(services, call)),
  );
}

async function take(services: Services, { request, id, signal }: Call): Promise<object> {
  const { daemon, sandboxes, log } = services;
  const { name: given, memory } = taking.parse(request.body);
  const name = given && withoutDefaultTag(given);
  checkKeepsMemory('memory', memory);
  const { user, cwd, templateID } = await sandboxes.notes(id, signal);
  const isTaken = name !== undefined && (await isSnapshotName(services, name, signal));
  const metadata = { e2b: { user, cwd, templateID, sandboxID: id } } as ArgsOf<'snapshot'>['metadata'];
  const kept = await daemon.call(
    'snapshot',
    { vm: id, name, metadata, ...(isTaken && { replace: true }) },
    { signal },
  );
  log.info({ sandbox: id, snapshot: kept.id }, 'Kept a snapshot');
  return { snapshotID: kept.id, names: name ? [name] : [] };
}

/** Only an SDK's snapshot gives up its name. An image would be lost, and a template would hide the new one. */
async function isSnapshotName(services: Services, name: string, signal: AbortSignal): Promise<boolean> {
  const found = await resolveTemplate(services, name).catch((error) => {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
  });
  if (!found) return false;
  if (sandboxOf(await services.daemon.call('getSnapshot', { snapshot: found.from }, { signal }))) return true;
  throw new ApiError(
    409,
    `${name} is the name of an image or a template. Use another, or delete that first.`,
  );
}

async function list({ daemon }: Services, { request, reply, signal }: Call): Promise<object[]> {
  const { sandboxID, name, ...page } = listing.parse(request.query);
  const found = new Map<string, { key: string; names: string[] }>();
  for (const snapshot of await daemon.call('listSnapshots', {}, { signal })) {
    const from = sandboxOf(snapshot);
    if (!from || (sandboxID && from !== sandboxID)) continue;
    const entry = found.get(snapshot.id) ?? { key: `${snapshot.createdAt} ${snapshot.id}`, names: [] };
    // One that was given no name is kept under its id.
    if (snapshot.name && snapshot.name !== snapshot.id) entry.names.push(snapshot.name);
    found.set(snapshot.id, entry);
  }
  const fitting = [...found].filter(
    ([id, { names }]) => !name || [id, ...names].includes(withoutDefaultTag(name)),
  );
  return pageOf(fitting, ([, { key }]) => key, page, reply).map(([snapshotID, { names }]) => ({
    snapshotID,
    names,
  }));
}

function sandboxOf({ metadata }: Snapshot): string | undefined {
  return source.safeParse(metadata.e2b).data?.sandboxID;
}

function withoutDefaultTag(name: string): string {
  return name.replace(/(?<=.):default$/, '');
}
