// What the tests of Host and Vm share. Whatever they start ends with the running test.
import { spawnSync } from 'node:child_process';
import { readdirSync, readFileSync, readlinkSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promiseHooks } from 'node:v8';
import { describe, expect, onTestFinished, test } from 'vitest';
import { type BootOptions, Host, type HostOptions, type Vm, VmforkError } from 'vmfork';
import { checksumOf, fillPattern, Probe, probeGuest, simulator } from 'vmfork/testing';
import { type Bench, benches, titleOf, whyNoUffd } from '../contract/by-hand.js';
import { mib, scratchDir } from '../contract/steps.js';

export { eventually, mib, newDisk, page, scratchDir } from '../contract/steps.js';

export const isRoot = process.geteuid?.() === 0;
export const lazyBenches: Bench[] = benches.map((bench) => ({
  ...bench,
  skip: bench.skip ?? whyNoUffd(bench),
}));

export const whyNoFuse = !works('sh', '-c', ': <>/dev/fuse') && 'this user cannot open /dev/fuse';

/** Declares the tests once for the simulator, and once for Firecracker. */
export function onEachBench(declare: (binary: string) => void): void {
  for (const bench of lazyBenches) describe.skipIf(bench.skip)(titleOf(bench), () => declare(bench.binary));
}

/** A test that is skipped, with the reason in its title, if there is one. */
export function testUnless(whyNot: string | false | undefined, title: string, body: () => unknown): void {
  test.skipIf(whyNot)(whyNot ? `${title} (skipped: ${whyNot})` : title, body);
}

export function works(program: string, ...args: string[]): boolean {
  return spawnSync(program, args, { stdio: 'ignore' }).status === 0;
}

/** It has no pool unless asked, so each of its processes is a VM. */
export async function openHost(firecracker: string, options: HostOptions = {}): Promise<Host> {
  const host = await Host.open({ firecracker, pool: 0, ...options, dir: options.dir ?? scratchDir() });
  onTestFinished(() => host.close());
  return host;
}

export async function reopen(host: Host, options: HostOptions = {}): Promise<Host> {
  await host.close();
  return openHost(host.firecracker.path, { ...options, dir: host.dir });
}

export function boot(host: Host, options: Partial<BootOptions> = {}): Promise<Vm> {
  return host.boot({ ...probeGuest, memoryMiB: 16, ...options });
}

/** A host, and a VM whose first MiB holds the pattern of seed 1. */
export async function hostWithVm(binary: string, options: Partial<BootOptions> = {}, hostOptions = {}) {
  const host = await openHost(binary, hostOptions);
  const vm = await boot(host, options);
  await write(vm, 1);
  return { host, vm };
}

const probes = new WeakMap<object, Probe>();

export function probe(vm: Vm): Probe {
  if (!probes.has(vm)) probes.set(vm, new Probe(vm));
  return probes.get(vm) as Probe;
}

export async function childOf(vm: Vm, options = {}): Promise<Vm> {
  await using fork = await vm.fork(options);
  return fork.take(fork.children[0]);
}

export function patternOf(seed: number, offsetMiB = 0, sizeMiB = 1): Buffer {
  const bytes = Buffer.alloc(sizeMiB * mib);
  fillPattern(bytes, offsetMiB * mib, seed);
  return bytes;
}

export function sumOf(seed: number, offsetMiB = 0, sizeMiB = 1): string {
  return checksumOf(patternOf(seed, offsetMiB, sizeMiB), offsetMiB * mib);
}

/** Fills one MiB of the arena. */
export async function write(vm: Vm, seed: number, offsetMiB = 0): Promise<void> {
  await probe(vm).fill({ offsetMiB, mib: 1, seed });
}

/** Checks that the arena's first MiBs hold the patterns of these seeds, in order. Seed 0 is zeros. */
export async function expectSeeds(vm: Vm, ...seeds: number[]): Promise<void> {
  const expected = Buffer.concat(seeds.map((seed, offsetMiB) => patternOf(seed, offsetMiB)));
  expect(await probe(vm).checksum({ mib: seeds.length }), `seeds ${seeds}`).toBe(checksumOf(expected, 0));
}

/** Checks that the writer's range is consistent, and gives the number of its writes. */
export async function expectConsistent(vm: Vm): Promise<number> {
  const { consistent, writes } = await probe(vm).verifyWriter();
  expect(consistent).toBe(true);
  return writes;
}

/** Checks that a call fails with this code, and with a message that holds the cause or remedy. */
export async function expectFailure(call: Promise<unknown>, code: string, words: RegExp = /./) {
  const error = await call.then(
    () => expect.unreachable(`It succeeded, and should have given ${code}.`),
    (failure) => failure,
  );
  expect(error).toBeInstanceOf(VmforkError);
  expect(`${error.code}: ${error.message}`).toMatch(new RegExp(`^${code}: `));
  expect(error.message).toMatch(words);
  return error as VmforkError;
}

/** An executable shell script. */
export function script(body: string): string {
  const path = join(scratchDir(), 'firecracker');
  writeFileSync(path, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
  return path;
}

/** A simulator whose faults can be changed. Each process keeps those that were set when it started. */
export function faultySimulator(faults = '', version = '1.16.1') {
  const list = join(scratchDir(), 'faults');
  const setFaults = (next: string) => writeFileSync(list, `${next}\n`);
  setFaults(faults);
  const variables = `VMFORK_SIMULATOR_VERSION=${version} VMFORK_SIMULATOR_FAULTS=$faults`;
  return { binary: script(`read faults < '${list}'\n${variables} exec '${simulator}' "$@"`), setFaults };
}

/** Runs a call whose signal fires once it has made that many promises, which marks a step in its work. */
export async function abortedAt<Value>(step: number, call: (signal: AbortSignal) => Promise<Value>) {
  const controller = new AbortController();
  let steps = 0;
  const stop = promiseHooks.onInit(() => {
    if (steps++ === step) queueMicrotask(() => controller.abort());
  });
  try {
    return { value: await call(controller.signal), steps };
  } catch (error) {
    if (error.code !== 'ABORTED') throw error;
    return { value: undefined, steps };
  } finally {
    stop();
  }
}

function statusOf(pid: number | string): string[] {
  try {
    return readFileSync(`/proc/${pid}/stat`, 'latin1').split(') ').at(-1)?.split(' ') ?? [];
  } catch {
    return [];
  }
}

function nameOf(pid: number): string | undefined {
  try {
    return readFileSync(`/proc/${pid}/comm`, 'latin1').trim();
  } catch {
    return undefined;
  }
}

export function isAlive(pid: number): boolean {
  return !['Z', 'X', undefined].includes(statusOf(pid)[0]);
}

/** This process's children, zombies included. */
export function childPids(parent = process.pid): number[] {
  const pids = readdirSync('/proc').filter((name) => /^\d+$/.test(name));
  return pids.filter((pid) => statusOf(pid)[1] === `${parent}`).map(Number);
}

export function diskServerPids(parent = process.pid): number[] {
  return childPids(parent).filter((pid) => nameOf(pid) === 'vmfork-disks');
}

/** The bytes of pages and disks that a store holds, with the unnamed files that we and our disk servers have open. */
export function bytesHeld({ dir }: Host): number {
  const named = readdirSync(dir, { recursive: true }).map((name) => join(dir, String(name)));
  const open = ['self', ...diskServerPids()].flatMap((pid) =>
    readdirSync(`/proc/${pid}/fd`).map((fd) => `/proc/${pid}/fd/${fd}`),
  );
  const sizes = new Map<number, number>();
  for (const path of [...named, ...open]) {
    try {
      const name = path.startsWith('/proc/') ? readlinkSync(path) : path;
      if (!name.startsWith(dir) || /^\/(records|format)/.test(name.slice(dir.length))) continue;
      const status = statSync(path);
      if (status.isFile()) sizes.set(status.ino, status.blocks * 512);
    } catch {
      // It was freed meanwhile.
    }
  }
  return [...sizes.values()].reduce((sum, bytes) => sum + bytes, 0);
}
