import type { ForkTimings, Host, MemoryMode, Strategy, Vm } from '../index.js';
import { checksumOf, fillPattern, Probe } from '../testing/index.js';
import type { Context } from './context.js';
import { counted, formatBytes, formatMs } from './text.js';

export interface DemoOptions {
  count: number;
  /** In MiB. */
  dirty: number;
}

export interface DemoReport {
  strategy: Strategy | undefined;
  memory: MemoryMode;
  fallback: string | undefined;
  timings: ForkTimings;
  /** One sentence for each verification that failed. */
  failures: string[];
}

const mebibyte = 2 ** 20;
/** The guest's memory starts with the part that it keeps rewriting. The data lies after that. */
const busy = { offset: 0, length: 4 * mebibyte };
const seeds = { beforeFork: 1, afterFork: 2, firstChild: 3 };

export function guestMiB({ dirty }: DemoOptions): number {
  return Math.max(128, dirty + 16);
}

/** Compares what each guest reads with what the host computes that it must hold. */
export async function forkAndVerify(
  host: Host,
  vm: Vm,
  { count, dirty }: DemoOptions,
  { output, signal }: Context,
): Promise<DemoReport> {
  const data = { offset: busy.length, length: dirty * mebibyte, signal };
  const ownPart = { ...data, length: mebibyte };
  const failures: string[] = [];
  const expect = (holds: boolean, who: Vm, complaint: string): void => {
    if (!holds) failures.push(`${who.name} ${complaint}.`);
  };
  const step = async <Result>(title: string, work: () => Promise<Result>): Promise<Result> => {
    output.remark(title);
    output.progress('Working');
    return work().finally(() => output.endProgress());
  };

  const parent = new Probe(vm);
  await step(
    `1. Booted a guest of ${vm.memoryMiB} MiB. It fills ${formatBytes(data.length)}, and keeps writing.`,
    async () => {
      await Promise.all([parent.fill({ ...data, seed: seeds.beforeFork }), host.warm({ signal })]);
      await parent.startWriter({ ...busy, signal });
    },
  );

  const fork = await step(`2. Forking ${counted(count, 'child', 'children')}.`, () =>
    vm.fork({ count, each: (index) => ({ name: `child-${index}` }), signal }),
  );
  const { strategy, memory, fallback, timings } = fork;
  output.remark(
    `   Strategy ${strategy}, memory ${memory}. The parent was paused for ${formatMs(timings.pauseMs)}; ` +
      `the first child ran after ${formatMs(timings.firstChildMs)}, and all after ${formatMs(timings.totalMs)}.`,
  );
  if (fallback) output.remark(`   ${fallback}`);
  const children = fork.children.map((child, index) => ({
    child,
    probe: new Probe(child),
    seed: seeds.firstChild + index,
  }));

  await step(
    '3. The parent overwrites its data. Each child must still hold the instant of the fork.',
    async () => {
      const family = [{ child: vm, probe: parent }, ...children];
      await Promise.all(
        family.map(async ({ child, probe }) => {
          await probe.stopWriter({ signal });
          expect(
            (await probe.verifyWriter({ signal })).consistent,
            child,
            'holds no single instant of its writes',
          );
        }),
      );
      await parent.fill({ ...data, seed: seeds.afterFork });
      const inherited = expectedChecksum(data, seeds.beforeFork);
      await Promise.all(
        children.map(async ({ child, probe }) =>
          expect((await probe.checksum(data)) === inherited, child, "does not hold the parent's data"),
        ),
      );
    },
  );

  await step("4. Each child writes data of its own. Nobody may see another's.", async () => {
    await Promise.all(children.map(({ probe, seed }) => probe.fill({ ...ownPart, seed })));
    for (const { child, probe, seed } of children) {
      const checksum = await probe.checksum(ownPart);
      expect(checksum === expectedChecksum(ownPart, seed), child, 'does not hold its own writes');
      await host.lineage.update(child, { checksum }, { signal });
    }
    const isIntact = (await parent.checksum(data)) === expectedChecksum(data, seeds.afterFork);
    expect(isIntact, vm, 'does not hold its own writes');
    await fork.snapshot.keep({ name: 'fork', signal });
  });
  return { strategy, memory, fallback, timings, failures };
}

function expectedChecksum({ offset, length }: { offset: number; length: number }, seed: number): string {
  const bytes = new Uint8Array(length);
  fillPattern(bytes, offset, seed);
  return checksumOf(bytes, offset);
}
