import { abortable, optional, withTimeout } from '../../base/waiting.js';
import { whyNotRunning } from '../inventory.js';
import type { Operations } from './call.js';
import { findSnapshot } from './snapshots.js';

/** A guest never waits for its console, so a follower that falls this far behind misses some. */
const maxUnsentBytes = 2 ** 22;
const typingTimeoutMs = 60_000;

export const guests: Operations<'metrics' | 'changes' | 'connectPort' | 'readConsole' | 'writeConsole'> = {
  metrics: async ({ manager, signal }, { vm }) => (await manager.sandbox(vm, signal)).metrics({ signal }),

  async changes(call, { vm, since }) {
    const box = await call.manager.sandbox(vm, call.signal);
    return box.changesSince((await findSnapshot(call, since)).reference, { signal: call.signal });
  },

  connectPort: async ({ manager, signal }, { vm, port }) =>
    (await manager.sandbox(vm, signal)).connectPort(port, { signal }),

  async readConsole({ manager, signal }, { vm: word, follow }, events) {
    const entry = await manager.entry(word, signal);
    if (entry.state === 'elsewhere') throw whyNotRunning(entry);
    await events.send({ id: entry.id });
    const pass = (chunk: Buffer): void => {
      if (events.unsentBytes < maxUnsentBytes) optional(events.send({ output: chunk.toString('base64') }));
    };
    const vm = manager.runningWithId(entry.id);
    pass(vm?.console.recent() ?? (await manager.consoles.read(entry.id)));
    if (!vm || !follow) return;
    vm.console.on('data', pass);
    await manager.consoles.closed(vm, signal).finally(() => vm.console.off('data', pass));
  },

  async writeConsole({ manager, signal }, { vm, text }) {
    const { id, console } = await manager.find(vm, signal);
    const written = new Promise<void>((resolve, reject) => {
      console.write(text, (error) => (error ? reject(error) : resolve()));
    });
    const complain = (): string =>
      `${id} has not read its console for ${typingTimeoutMs} ms. See if it hangs.`;
    await withTimeout(abortable(written, signal), typingTimeoutMs, complain);
    return { id };
  },
};
