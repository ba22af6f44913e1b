// What changes a sandbox that exists.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { ArgsOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import { toRefusal } from '../failures.js';
import { isPaused, MissingSandbox, type Rules } from '../sandboxes.js';
import type { Services } from '../services.js';
import {
  answering,
  type Call,
  checkKeepsMemory,
  defaultSeconds,
  explainFullHost,
  fields,
  paused,
  seconds,
} from './calls.js';
import { ruleFields, toNetwork } from './network.js';
import { accessTo } from './views.js';

const connecting = fields({ timeout: seconds, memory: z.boolean() });
const timing = z.object({ timeout: seconds });
const pausing = fields({ memory: z.boolean() });
const networking = fields({ ...ruleFields, allow_internet_access: z.boolean() });

export function registerLifeCycle(app: FastifyInstance, services: Services): void {
  for (const path of ['/v2/sandboxes/:id/connect', '/sandboxes/:id/connect']) {
    app.post(
      path,
      answering(200, (call) => connect(services, call)),
    );
  }
  app.post(
    '/sandboxes/:id/timeout',
    answering(204, (call) => setDeadline(services, call)),
  );
  app.post(
    '/sandboxes/:id/pause',
    answering(204, (call) => pause(services, call)),
  );
  app.put(
    '/sandboxes/:id/network',
    answering(204, (call) => setNetwork(services, call)),
  );
  app.delete(
    '/sandboxes/:id',
    answering(204, (call) => kill(services, call)),
  );
}

/** It wakes a paused sandbox, and never shortens the life of a running one. */
async function connect(services: Services, { request, reply, id, signal }: Call): Promise<object> {
  const { daemon, sandboxes, log } = services;
  const { timeout = defaultSeconds, memory } = connecting.parse(request.body);
  checkKeepsMemory('memory', memory);
  const vm = await sandboxes.get(id, signal);
  const expiresInMs = timeout * 1000;
  if (isPaused(vm)) {
    const woken = await daemon.call('wake', { vm: id, expiresInMs }, { signal }).catch(explainFullHost);
    log.info({ sandbox: id }, 'Resumed a sandbox');
    reply.code(woken.woken ? 201 : 200);
  } else if (vm.expiresAt && Date.parse(vm.expiresAt) < Date.now() + expiresInMs) {
    await daemon.call('updateVm', { vm: id, expiresInMs }, { signal });
  }
  return accessTo(services, request, vm);
}

async function setDeadline({ daemon, sandboxes }: Services, { request, id, signal }: Call): Promise<void> {
  const { timeout } = timing.parse(request.body);
  if (isPaused(await sandboxes.get(id, signal))) throw paused(404, id);
  await daemon.call('updateVm', { vm: id, expiresInMs: timeout * 1000 }, { signal });
}

async function pause({ daemon, sandboxes, log }: Services, { request, id, signal }: Call): Promise<void> {
  checkKeepsMemory('memory', pausing.parse(request.body).memory);
  await sandboxes.notes(id, signal);
  // A client that stops waiting still wants it paused.
  const { suspended } = await daemon.call('suspend', { vm: id }).catch((error) => {
    // The SDKs read any 409 as "paused already".
    throw toRefusal(error).code === 409 ? new ApiError(400, error.message) : error;
  });
  if (!suspended) throw new ApiError(409, `The sandbox ${id} is paused already.`);
  log.info({ sandbox: id }, 'Paused a sandbox');
}

async function setNetwork({ daemon, sandboxes }: Services, { request, id, signal }: Call): Promise<void> {
  const { allow_internet_access: allowInternetAccess, ...lists } = networking.parse(request.body);
  await sandboxes.notes(id, signal);
  const e2bNetwork: Rules = { ...lists, allowInternetAccess };
  const annotations = { e2bNetwork } as ArgsOf<'updateVm'>['annotations'];
  await daemon.call('updateVm', { vm: id, network: toNetwork(e2bNetwork), annotations }, { signal });
}

async function kill({ daemon, sandboxes, log }: Services, { id, signal }: Call): Promise<void> {
  await sandboxes.notes(id, signal);
  const { killed } = await daemon.call('kill', { vm: id });
  sandboxes.forget(id);
  if (!killed) throw new MissingSandbox(id);
  log.info({ sandbox: id }, 'Killed a sandbox');
}
