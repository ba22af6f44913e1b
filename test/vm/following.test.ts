// Siblings in shared memory gain by each other's faults, and none depends on another for it.
import { spawn } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { expect, onTestFinished, test } from 'vitest';
import type { Vm } from 'vmfork';
import { checksumOf, fillPattern, type TouchPlan, touchPattern } from 'vmfork/testing';
import { expectFilled, filledVm } from './filled.js';
import { onEachSharingBench, reclaim, statusField, whyNoReclaim } from './kernel.js';
import { childOf, mib, openHost, probe, testUnless } from './setup.js';

/** Every other page of 512 blocks. */
const halves = { mib: 32, write: true, stride: 2, order: 'random' } as const;
const privateMiB = (vm: Vm) => Number(statusField(vm, 'RssAnon')) / 1024;

function sumAfter(...plans: TouchPlan[]): string {
  const model = new Uint8Array(32 * mib);
  fillPattern(model, 0, 1);
  for (const plan of plans) touchPattern(model, 0, plan);
  return checksumOf(model, 0);
}

/** Siblings wait for a leader only while no CPU is idle. */
function fillCpus(): void {
  for (let cpu = 0; cpu < availableParallelism(); cpu++) {
    const spinner = spawn('sh', ['-c', 'while kill -0 $PPID; do :; done'], { stdio: 'ignore' });
    onTestFinished(() => void spinner.kill('SIGKILL'));
  }
}

onEachSharingBench((binary) => {
  async function readers(count: number): Promise<readonly Vm[]> {
    const { children } = await (await filledVm(await openHost(binary))).fork({ count });
    await expectFilled(children);
    return children;
  }

  test("a child is spared its sibling's write faults, and its next fork holds just its own writes", async () => {
    const [first, second] = await readers(2);
    const plan = { mib: 32, write: true, stride: 16, order: 'random' } as const;
    await probe(first).touch(plan);
    // It stops early, so some blocks that were opened for it stay unwritten.
    const part = { ...plan, pages: 300 };
    await probe(second).touch(part);
    expect(second.stats().writeFaults).toBeLessThan(100);

    const child = await childOf(second);
    await probe(second).touch(plan);
    expect(await probe(child).checksum({ mib: 32 })).toBe(sumAfter(part));
  });

  test('a child gets copies of just the pages that its sibling wrote, with its own bytes in them', async () => {
    const [first, second, idle] = await readers(3);
    const before = [privateMiB(second), privateMiB(idle)];
    await probe(first).touch(halves);
    // These are 4 MiB, and lie in nearly all blocks. The sibling wrote 16 MiB, and whole blocks would be 32.
    const part = { ...halves, pages: 1024 };
    await probe(second).touch(part);
    expect(privateMiB(second) - before[0]).toBeGreaterThan(10);
    expect(privateMiB(second) - before[0]).toBeLessThan(19);
    expect(privateMiB(idle) - before[1]).toBeLessThan(1);
    expect(await probe(second).checksum({ mib: 32 })).toBe(sumAfter(part));
    expect(await probe(await childOf(second)).checksum({ mib: 32 })).toBe(sumAfter(part));
  });

  testUnless(whyNoReclaim, 'pages that reclaim has unmapped hold up no copy', async () => {
    const [first, second] = await readers(2);
    await probe(first).touch(halves);
    await probe(second).touch({ ...halves, pages: 50 });
    await reclaim(second);
    await probe(second).touch(halves);
    expect(await probe(second).checksum({ mib: 32 })).toBe(sumAfter({ ...halves, pages: 50 }, halves));
  });

  test('siblings in step on full CPUs finish, while some are killed, paused or forked', async () => {
    const [killed, paused, forked, ...rest] = await readers(6);
    fillCpus();
    const lost = probe(killed)
      .touch(halves)
      .catch(() => {});
    const later = probe(paused).touch(halves);
    const working = [forked, ...rest].map((vm) => probe(vm).touch(halves));
    const [child] = await Promise.all([childOf(forked), killed.kill({ force: true }), paused.pause(), lost]);
    await Promise.all(working);
    await paused.resume();
    await later;
    for (const vm of [paused, forked, ...rest])
      expect(await probe(vm).checksum({ mib: 32 })).toBe(sumAfter(halves));
    expect(child.state).toBe('running');
  });
});
