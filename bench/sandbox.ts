// npm run bench:sandbox [-- samples]: a fork of a prepared sandbox beside a cold boot of the same image.
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Host, type MemoryMode } from 'vmfork';
import { type BootFiles, buildImage, Sandbox } from 'vmfork/sandbox';
import { Lease } from '#lib/base/lease.js';
import { AgentClient, Commands, dialVsock } from '#lib/sandbox/agent/index.js';
import { printed } from './guest.js';
import { type Summary, sample } from './sampling.js';
import { describeHost, memoryOf } from './system.js';

const patienceMs = 600_000;
const memoryMiB = 256;
const children = 4;
const firstCommand = ['echo', 'ready'];
const wantedRatio = 3;
const modes: readonly MemoryMode[] = ['shared', 'lazy', 'mapped'];
const holder = "import sys; held = b'x' * (64 << 20); print(flush=True); sys.stdin.read()";

async function answer(commands: Commands): Promise<void> {
  const { stdout } = await commands.run(firstCommand, { timeoutMs: patienceMs });
  if (stdout !== 'ready\n') throw new Error(`A guest answered ${JSON.stringify(stdout)}.`);
}

/** The least that a boot can do: it copies no file, stays out of lazy memory, and starts no Python. */
async function bootCold(host: Host, files: BootFiles): Promise<number> {
  const { kernel, initrd, bootArgs, root, rootKind } = files;
  const drives = [{ path: root, kind: rootKind, readOnly: true }];
  await host.warm({ count: 1 });
  const start = performance.now();
  await using vm = await host.boot({
    kernel,
    initrd,
    bootArgs,
    drives,
    memoryMiB,
    vsock: true,
    entropy: true,
  });
  // Dialling a guest that is not listening yet would slow its boot.
  await printed(vm.console, 'vmfork-agent ready');
  await using agent = new AgentClient({
    dial: dialVsock(vm.vsockPath as string),
    requestTimeoutMs: patienceMs,
  });
  await answer(new Commands(agent));
  return performance.now() - start;
}

/** Each parent is new, so that all of Python's memory is dirty. */
async function forkOne(host: Host, memory: MemoryMode): Promise<number> {
  await using parent = await prepareParent(host);
  await host.warm({ count: 1 });
  const start = performance.now();
  await using fork = await parent.fork({ memory });
  await answer((fork.children[0] as Sandbox).commands);
  return performance.now() - start;
}

async function privateMiB(parent: Sandbox, memory: MemoryMode): Promise<number[]> {
  await using fork = await parent.fork({ count: children, memory });
  for (const child of fork.children) await answer(child.commands);
  return await Promise.all(fork.children.map(async ({ pid }) => (await memoryOf([pid])).privateMiB));
}

async function prepareParent(host: Host): Promise<Sandbox> {
  const parent = await Sandbox.create(host, 'python');
  const python = await parent.commands.spawn(['python3', '-ISc', holder]);
  for await (const _line of python.stdout.iterator({ destroyOnReturn: false })) {
    await python.disconnect();
    return parent;
  }
  throw new Error('Python ended before it held its memory.');
}

async function main(files: BootFiles, samples: number): Promise<void> {
  const parentDir = join(tmpdir(), `vmfork-bench-${process.geteuid?.()}`);
  await Lease.sweep(parentDir);
  await using lease = await Lease.create(parentDir);
  await using host = await Host.open({ dir: lease.dir, pool: 0 });
  console.log(JSON.stringify(await describeHost(host.firecracker.description, host.dir)));

  const patience = { bootTimeoutMs: patienceMs, requestTimeoutMs: patienceMs };
  await buildImage(host, { from: files, name: 'python', memoryMiB, ...patience });
  // They take turns, because an emulator's speed drifts, and depends on what ran in the same memory before.
  const ms = await sample({ atLeast: samples }, async () => ({
    cold: await bootCold(host, files),
    shared: await forkOne(host, 'shared'),
    lazy: await forkOne(host, 'lazy'),
    mapped: await forkOne(host, 'mapped'),
  }));
  const times = ({ p50, p99 }: Summary): string => `${p50.toFixed(0)} / ${p99.toFixed(0)}`;
  const gain = (memory: MemoryMode): number => ms.cold.p50 / ms[memory].p50;
  console.log(
    `\n| Start | First answer in ms, median / slowest of ${samples} | Times sooner | Private MiB of ${children} children |`,
  );
  console.log(`|---|---|---|---|\n| Cold boot | ${times(ms.cold)} | | |`);

  await using parent = await prepareParent(host);
  for (const memory of modes) {
    const sizes = (await privateMiB(parent, memory)).map((size) => size.toFixed(1));
    console.log(
      `| Fork, ${memory} | ${times(ms[memory])} | ${gain(memory).toFixed(1)} | ${sizes.join(', ')} |`,
    );
  }
  const verdict = gain('shared') >= wantedRatio ? 'met' : 'MISSED';
  console.log(`\nTarget, a default (shared) fork at least ${wantedRatio} times sooner: ${verdict}`);
}

const fixtures = process.env.VMFORK_LINUX_FIXTURES;
const samples = Number(process.argv[2] ?? 5);
if (fixtures && Number.isInteger(samples) && samples > 0) await main(JSON.parse(fixtures).debian, samples);
else {
  console.error('Usage: npm run bench:sandbox [-- samples]');
  process.exitCode = 2;
}
