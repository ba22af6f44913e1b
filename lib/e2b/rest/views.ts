// Sandboxes as the SDKs expect them.
import type { FastifyRequest } from 'fastify';
import { isPaused, notesOf, type RunningVm, rulesOf, type Vm } from '../sandboxes.js';
import type { Services } from '../services.js';

/** The SDKs choose features by it. From 0.6.3 on, a watch may ask for entries. */
export const envdVersion = '0.6.4';
const never = '9999-01-01T00:00:00.000Z';

/** What a client needs to use a sandbox. */
export function accessTo(services: Services, request: FastifyRequest, vm: Vm | RunningVm): object {
  const { tokens, settings } = services;
  return {
    ...identityOf(vm),
    domain: settings.domain ?? `localhost:${request.socket.localPort}`,
    envdAccessToken: tokens.access(vm.id),
    trafficAccessToken: notesOf(vm).isPublic ? undefined : tokens.traffic(vm.id),
  };
}

export function infoOf(vm: Vm): object {
  const { allowInternetAccess, ...rules } = rulesOf(vm);
  const { isPublic, maskRequestHost } = notesOf(vm);
  return {
    ...identityOf(vm),
    startedAt: vm.createdAt,
    endAt: vm.expiresAt ?? never,
    state: stateOf(vm),
    cpuCount: vm.vcpus ?? 0,
    memoryMB: Math.round(vm.memoryMiB ?? 0),
    // Only the guest knows, and metrics ask it.
    diskSizeMB: 0,
    pausedRetentionSeconds: null,
    expiresAt: null,
    metadata: metadataOf(vm),
    allowInternetAccess,
    network: { ...rules, allowPublicTraffic: isPublic, maskRequestHost },
    lifecycle: {
      onTimeout: vm.onExpiry === 'suspend' ? 'pause' : 'kill',
      autoResume: vm.wakesOnRequest ?? false,
    },
  };
}

export function stateOf(vm: Vm): 'paused' | 'running' {
  return isPaused(vm) ? 'paused' : 'running';
}

/** The lineage also holds numbers, such as rewards, and E2B only text. */
export function metadataOf({ metadata }: Vm): Record<string, string> {
  const toText = (value: unknown): string => (typeof value === 'string' ? value : JSON.stringify(value));
  return Object.fromEntries(Object.entries(metadata).map(([key, value]) => [key, toText(value)]));
}

function identityOf(vm: Vm | RunningVm): object {
  const { templateID, alias } = notesOf(vm);
  return { sandboxID: vm.id, templateID, alias, clientID: 'vmfork', envdVersion };
}
