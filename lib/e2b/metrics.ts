import { collectDefaultMetrics, Gauge, Histogram, Registry } from 'prom-client';
import type { ResultOf } from '../daemon/client.js';
import type { Services } from './services.js';

type Stats = ResultOf<'stats'>;

const figures: readonly [name: string, help: string, read: (stats: Stats) => number][] = [
  ['vms_running', 'VMs that run', ({ vms }) => vms.filter(({ state }) => state !== 'suspended').length],
  ['vms_suspended', 'VMs that are suspended', ({ store }) => store.suspendedVms],
  [
    'vms_private_bytes',
    'Memory that VMs hold alone',
    ({ vms }) => vms.reduce((sum, vm) => sum + vm.privateBytes, 0),
  ],
  ['vms_shared_bytes', 'Memory that VMs share', ({ sharedBytes }) => sharedBytes],
  [
    'host_available_bytes',
    'Memory that is left for VMs',
    ({ availableBytes }) => availableBytes ?? Number.NaN,
  ],
  ['store_bytes', 'Size of the store', ({ store }) => store.bytes],
  ['store_cache_bytes', "Size of the store's caches", ({ store }) => store.cacheBytes],
  ['store_snapshots', 'Kept snapshots', ({ store }) => store.snapshots],
  ['pool_idle', 'Firecracker processes that wait for a VM', ({ pool }) => pool.idle],
  ['daemon_memory_bytes', "The daemon's memory", ({ daemon }) => daemon.memoryBytes],
  ['daemon_cpu_seconds', "The daemon's processor time", ({ daemon }) => daemon.cpuMs / 1000],
  ['daemon_open_requests', "The daemon's open requests", ({ daemon }) => daemon.openRequests],
];

/** Prometheus metrics of the gateway and of its daemon. */
export class Metrics {
  readonly #services: Services;
  readonly #registry = new Registry();
  readonly #requests = new Histogram({
    name: 'vmfork_gateway_request_seconds',
    help: 'Time from a request to the end of its reply',
    labelNames: ['route', 'status'],
    buckets: [0.005, 0.025, 0.1, 0.5, 2.5, 10, 60],
    registers: [this.#registry],
  });

  constructor(services: Services) {
    this.#services = services;
    // The default precision would wake an idle process 100 times a second.
    collectDefaultMetrics({ register: this.#registry, eventLoopMonitoringPrecision: 250 });
  }

  get contentType(): string {
    return this.#registry.contentType;
  }

  /** `route` must come from a fixed set, and never from the client. */
  observe(route: string, status: number, seconds: number): void {
    this.#requests.observe({ route, status }, seconds);
  }

  async render(signal: AbortSignal): Promise<string> {
    const { daemon, streams } = this.#services;
    const stats = await daemon.call('stats', {}, { signal }).catch(() => undefined);
    const now = new Registry();
    const add = (name: string, help: string, value: number): void =>
      new Gauge({ name: `vmfork_${name}`, help, registers: [now] }).set(value);
    add('gateway_open_streams', 'Open commands, watches, transfers and connections to ports', streams.count);
    add('daemon_up', 'Whether the daemon answers', stats ? 1 : 0);
    if (stats) for (const [name, help, read] of figures) add(name, help, read(stats));
    return Registry.merge([this.#registry, now]).metrics();
  }
}
