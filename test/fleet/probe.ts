// The probe guest, reached through any host's API. native/testing/probe/serial.hpp has its protocol.
import { Host } from 'vmfork';
import { checksumOf, fillPattern, probeGuest } from 'vmfork/testing';
import type { DaemonClient } from '#lib/daemon/client.js';

const bytes = 2 ** 16;
/** A length is sent plus one. */
const range = `0 ${(bytes + 1).toString(36)}`;
const seedsBySum = new Map<string, number>();
let asked = 0;

/** Keeps a snapshot named "probe". */
export async function storeProbe(dir: string, firecracker: string): Promise<void> {
  await using host = await Host.open({ dir, firecracker, pool: 0 });
  const vm = await host.boot({ ...probeGuest, memoryMiB: 16 });
  await (await vm.snapshot({ name: 'probe' })).close();
}

async function ask(client: DaemonClient, vm: string, request: string, signal?: AbortSignal): Promise<string> {
  const tag = (++asked).toString(36).padStart(3, '0');
  await client.call('writeConsole', { vm, text: `@${tag}${request}\n` }, { signal });
  let output = '';
  for await (const event of await client.events('readConsole', { vm, follow: true }, { signal })) {
    output += Buffer.from(event.output ?? '', 'base64').toString();
    const reply = new RegExp(`=${tag}(.*)\n`).exec(output)?.[1];
    if (reply !== undefined) return reply;
  }
  throw new Error(`${vm} stopped before it answered.`);
}

export async function write(
  client: DaemonClient,
  vm: string,
  seed: number,
  signal?: AbortSignal,
): Promise<void> {
  const pattern = Buffer.alloc(bytes);
  fillPattern(pattern, 0, seed);
  seedsBySum.set(checksumOf(pattern, 0), seed);
  await ask(client, vm, `f${range} ${seed.toString(36)}`, signal);
}

/** The seed that the guest's memory was written with. 0 stands for any bytes that no `write` made. */
export async function read(client: DaemonClient, vm: string, signal?: AbortSignal): Promise<number> {
  const words = (await ask(client, vm, `c${range}`, signal)).split(' ');
  const hex = (word = '') =>
    Number.parseInt(word || '0', 36)
      .toString(16)
      .padStart(8, '0');
  return seedsBySum.get(hex(words[0]) + hex(words[1])) ?? 0;
}
