// Creating and forking.
import { setTimeout as sleep } from 'node:timers/promises';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { hasCode } from '../../base/errors.js';
import type { ArgsOf } from '../../daemon/client.js';
import { ApiError } from '../context.js';
import { notOffered } from '../failures.js';
import type { Notes, Rules, RunningVm, Vm } from '../sandboxes.js';
import type { Services } from '../services.js';
import { resolveTemplate } from '../templates/index.js';
import {
  answering,
  type Call,
  checkKeepsMemory,
  defaultSeconds,
  explainFullHost,
  fields,
  seconds,
} from './calls.js';
import { ruleFields, toNetwork } from './network.js';
import { accessTo } from './views.js';

const flag = z.boolean();
const texts = z.record(z.string(), z.string());
const creation = fields({
  templateID: z.string().min(1).max(255),
  ...{ timeout: seconds, metadata: texts, envVars: texts, cpuCount: z.int(), memoryMB: z.int() },
  ...{ autoPause: flag, autoPauseMemory: flag, autoResume: fields({ enabled: flag }, 'autoResume.') },
  // Every sandbox has a token.
  secure: flag,
  // The SDKs start the template's mcp-gateway themselves, as a command.
  mcp: z.unknown(),
  allow_internet_access: flag,
  network: fields(
    {
      ...{ ...ruleFields, allowPublicTraffic: flag, exposeLocalhostPorts: flag },
      maskRequestHost: z.string().regex(/^[!-~]{0,255}$/),
    },
    'network.',
  ),
});
const forking = fields({ count: z.int().min(1).max(100), timeout: seconds });

const oldDefaultSeconds = 15;

export function registerStarts(app: FastifyInstance, services: Services): void {
  app.post(
    '/v2/sandboxes',
    answering(201, (call) => create(services, call, defaultSeconds)),
  );
  app.post(
    '/sandboxes',
    answering(201, (call) => create(services, call, oldDefaultSeconds)),
  );
  app.post(
    '/sandboxes/:id/fork',
    answering(201, (call) => fork(services, call)),
  );
}

async function create(
  services: Services,
  { request, signal }: Call,
  fallbackSeconds: number,
): Promise<object> {
  const body = creation.parse(request.body);
  const { timeout = fallbackSeconds, autoResume } = body;
  const { allowPublicTraffic = true, exposeLocalhostPorts, maskRequestHost, ...lists } = body.network ?? {};
  checkKeepsMemory('autoPauseMemory', body.autoPauseMemory);
  if (exposeLocalhostPorts === false) {
    throw notOffered('network.exposeLocalhostPorts: false', 'Use allowPublicTraffic: false.');
  }
  if (body.templateID === undefined)
    throw new ApiError(400, 'The field templateID is missing. Name a template.');

  const { from, templateID, alias, defaults } = await resolveTemplate(services, body.templateID);
  const e2b: Notes = {
    ...{ templateID, alias, user: defaults.user, cwd: defaults.cwd },
    ...{ isPublic: allowPublicTraffic, maskRequestHost: maskRequestHost || undefined },
  };
  const e2bNetwork: Rules = { ...lists, allowInternetAccess: body.allow_internet_access };
  const network = toNetwork(e2bNetwork);
  const args: ArgsOf<'restore'> = {
    ...{ from, metadata: body.metadata, envs: body.envVars, memoryMiB: body.memoryMB, vcpus: body.cpuCount },
    // Some SDKs ask for the internet unbidden, which must not undo the rules that an image was built with.
    network: network === true ? undefined : network,
    expiresInMs: timeout * 1000,
    onExpiry: body.autoPause ? 'suspend' : 'kill',
    ...(autoResume?.enabled && {
      wakesOnRequest: true,
      wakesForMs: Math.max(timeout, defaultSeconds) * 1000,
    }),
    annotations: { e2b, e2bNetwork } as ArgsOf<'restore'>['annotations'],
  };
  const key = request.headers['idempotency-key'];
  const vm = await (key ? startOnce(services, args, String(key), signal) : start(services, args, signal));
  services.sandboxes.remember(vm);
  services.log.info({ sandbox: vm.id, template: templateID }, 'Created a sandbox');
  return accessTo(services, request, vm);
}

async function start({ daemon }: Services, args: ArgsOf<'restore'>, signal: AbortSignal): Promise<RunningVm> {
  const [vm] = (await daemon.call('restore', args, { signal }).catch(explainFullHost)).vms as [RunningVm];
  if (vm.sandbox) return vm;
  await daemon.call('kill', { vm: vm.id });
  throw new ApiError(
    400,
    `${args.from} has no guest agent, so it is no template. Use an image of "vmfork build".`,
  );
}

/** The key becomes the VM's name, which the daemon gives to no other. */
async function startOnce(
  services: Services,
  args: ArgsOf<'restore'>,
  key: string,
  signal: AbortSignal,
): Promise<Vm | RunningVm> {
  const name = `e2b-${services.tokens.derive('idempotency', key).slice(0, 24)}`;
  const isTaken = (error: Error): undefined => {
    if (!hasCode(error, 'ALREADY_EXISTS') || !error.message.includes(name)) throw error;
  };
  // An earlier request's VM is not listed while it starts.
  for (; ; await sleep(100, undefined, { signal })) {
    const vm =
      (await start(services, { ...args, name }, signal).catch(isTaken)) ??
      (await services.sandboxes.list(signal)).find((other) => other.name === name);
    if (vm) return vm;
  }
}

async function fork(services: Services, { request, id, signal }: Call): Promise<object[]> {
  const { daemon, sandboxes, log } = services;
  const { count = 1, timeout = defaultSeconds } = forking.parse(request.body);
  await sandboxes.notes(id, signal);
  const args = { vm: id, count, expiresInMs: timeout * 1000 };
  const { vms } = await daemon.call('fork', args, { signal }).catch(explainFullHost);
  for (const vm of vms) sandboxes.remember(vm);
  log.info({ sandbox: id, count }, 'Forked a sandbox');
  return vms.map((vm) => ({ sandbox: accessTo(services, request, vm) }));
}
