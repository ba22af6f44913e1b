// The names that the programs of system.ts can use. Their environment names the binary and the directories.
import { writeSync } from 'node:fs';
import { checkHost, Host } from 'vmfork';
import { Probe, probeGuest } from 'vmfork/testing';

export { default as assert } from 'node:assert/strict';
export { checkHost, Host, Probe, probeGuest };

export const open = (options) => Host.open({ pool: 0, ...options });

/** A VM whose first MiB holds the pattern of seed 1. */
export async function boot(host, options) {
  const vm = await host.boot({ ...probeGuest, memoryMiB: 16, ...options });
  await new Probe(vm).fill({ mib: 1, seed: 1 });
  return vm;
}

export const checksum = (vm) => new Probe(vm).checksum({ mib: 1 });

export const report = (value) => writeSync(1, `${JSON.stringify(value)}\n`);
