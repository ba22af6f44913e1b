// What describes sandboxes. None of it resumes a paused one.
import { setTimeout as sleep } from 'node:timers/promises';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { ApiError } from '../context.js';
import { isPaused, notesOf, type Vm } from '../sandboxes.js';
import type { Services } from '../services.js';
import { answering, type Call } from './calls.js';
import { pageOf, paging } from './paging.js';
import { accessTo, infoOf, metadataOf, stateOf } from './views.js';

const listing = paging.extend({
  state: z.preprocess(
    (given) => (given ? [given].flat().join(',').split(',') : undefined),
    z.array(z.enum(['running', 'paused'])).optional(),
  ),
  metadata: z.string().default(''),
  template: z.string().optional(),
  startedAfter: z.coerce.date().optional(),
});
const period = z.object({ start: z.coerce.number().default(0), end: z.coerce.number().default(2 ** 53) });

const sampleMs = 100;
/** A client's "now" is rounded, and was a moment ago. */
const slackSeconds = 2;

export function registerQueries(app: FastifyInstance, services: Services): void {
  app.get(
    '/v2/sandboxes',
    answering(200, (call) => list(services, call)),
  );
  app.get(
    '/sandboxes/:id',
    answering(200, (call) => describe(services, call)),
  );
  app.get(
    '/sandboxes/:id/metrics',
    answering(200, (call) => measure(services, call)),
  );
}

/** It is a query string, whose keys and values were escaped once before. */
export function parseMetadataFilter(text: string): [key: string, value: string][] {
  try {
    return Array.from(new URLSearchParams(text), ([key, value]) => [
      decodeURIComponent(key),
      decodeURIComponent(value),
    ]);
  } catch {
    throw new ApiError(400, 'The metadata filter has a broken escape. Write % as %2525 in it.');
  }
}

async function list({ sandboxes }: Services, { request, reply, signal }: Call): Promise<object[]> {
  const { state, metadata, template, startedAfter, ...page } = listing.parse(request.query);
  const pairs = parseMetadataFilter(metadata);
  const fits = (vm: Vm): boolean => {
    const [own, { templateID, alias }] = [metadataOf(vm), notesOf(vm)];
    return (
      (state?.includes(stateOf(vm)) ?? true) &&
      pairs.every(([key, value]) => own[key] === value) &&
      (!template || template === templateID || template === alias) &&
      (!startedAfter || new Date(vm.createdAt) >= startedAfter)
    );
  };
  const vms = (await sandboxes.list(signal)).filter(fits);
  return pageOf(vms, ({ createdAt, id }) => `${createdAt} ${id}`, page, reply).map(infoOf);
}

async function describe(services: Services, { request, id, signal }: Call): Promise<object> {
  const vm = await services.sandboxes.get(id, signal);
  return { ...infoOf(vm), ...accessTo(services, request, vm) };
}

/** No history is kept, so this is one sample of the present. */
async function measure({ daemon, sandboxes }: Services, { request, id, signal }: Call): Promise<object[]> {
  const { start, end } = period.parse(request.query);
  const vm = await sandboxes.get(id, signal);
  const now = new Date();
  const timestampUnix = Math.floor(now.getTime() / 1000);
  if (isPaused(vm) || timestampUnix < start - slackSeconds || timestampUnix > end + slackSeconds) return [];
  const first = await daemon.call('metrics', { vm: id }, { signal });
  const began = performance.now();
  await sleep(sampleMs, undefined, { signal });
  const last = await daemon.call('metrics', { vm: id }, { signal });
  const cpuCount = vm.vcpus ?? 1;
  const share = (last.cpuMs - first.cpuMs) / (performance.now() - began) / cpuCount;
  return [
    {
      ...{ timestamp: now.toISOString(), timestampUnix, cpuCount },
      cpuUsedPct: Math.round(Math.min(Math.max(share, 0), 1) * 1000) / 10,
      ...{ memUsed: last.memoryUsedBytes, memTotal: last.memoryTotalBytes, memCache: 0 },
      ...{ diskUsed: last.diskUsedBytes, diskTotal: last.diskTotalBytes },
    },
  ];
}
