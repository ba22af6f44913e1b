import { VmforkError } from '../../base/errors.js';
import { isSimulator } from '../../base/programs.js';
import { version } from '../../base/version.js';
import { optional } from '../../base/waiting.js';
import { buildImage } from '../../sandbox/index.js';
import type { Operations } from './call.js';

export const machine: Operations<'health' | 'stats' | 'build'> = {
  health: async () => ({ version, pid: process.pid }),

  async stats({ manager, signal, openRequests }) {
    const all = await Promise.all(manager.hosts.list.map((host) => host.stats({ signal })));
    const sum = (of: (stats: (typeof all)[number]) => number): number =>
      all.reduce((total, stats) => total + of(stats), 0);
    const { user, system } = process.cpuUsage();
    return {
      vms: all.flatMap(({ vms }) => vms.filter(({ state }) => state !== 'suspended')),
      sharedBytes: sum(({ sharedBytes }) => sharedBytes),
      availableBytes: all[0]?.availableBytes,
      store: all[0]?.store ?? (await manager.store.size({ signal })),
      pool: {
        idle: sum(({ pool }) => pool.idle),
        hits: sum(({ pool }) => pool.hits),
        misses: sum(({ pool }) => pool.misses),
      },
      daemon: {
        memoryBytes: process.memoryUsage.rss(),
        cpuMs: (user + system) / 1000,
        openRequests,
        checkpoints: manager.checkpoints.size,
      },
    };
  },

  async build({ manager, signal, binary }, options, events) {
    const host = await manager.hosts.for(binary);
    if (isSimulator(host.firecracker.description)) {
      throw new VmforkError(
        'UNSUPPORTED',
        'The simulator cannot boot Linux, so it cannot build an image. Run "vmfork doctor".',
      );
    }
    const image = await buildImage(host, {
      ...{ kernel: manager.settings.kernel, ...options, signal },
      onProgress: (progress) => void optional(events.send(progress)),
      onOutput: (output, stream) => events.send({ output, stream }),
    });
    await events.send({ image });
  },
};
