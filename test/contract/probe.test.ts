import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { arenaFileOffset, checksumOf, fillPattern, touchPattern } from 'vmfork/testing';
import { benches, titleOf } from './by-hand.js';
import {
  balloon,
  boot,
  eventually,
  mib,
  newFiles,
  page,
  paused,
  restore,
  resumed,
  snapshot,
} from './steps.js';

for (const bench of benches) {
  const { binary } = bench;

  describe.skipIf(bench.skip)(`the probe guest on ${titleOf(bench)}`, () => {
    test.for([1, 3])('reports its arena and its %i vCPUs', async (vcpus) => {
      const { probe } = await boot(binary, { memoryMiB: 10, vcpus });
      expect(await probe.info()).toEqual({ arenaBytes: 10 * mib - arenaFileOffset, vcpus });
    });

    test('does to its arena what the twins do to an array', async () => {
      const vm = await boot(binary, { memoryMiB: 3 });
      const model = Buffer.alloc(mib);
      const range = (unit) =>
        fc.tuple(fc.nat(mib / unit), fc.nat(mib / unit)).map(([first, second]) => ({
          offset: Math.min(first, second) * unit,
          length: Math.abs(first - second) * unit,
        }));
      const seed = fc.nat(2 ** 32 - 1);
      const stride = fc.integer({ min: 1, max: 5 });
      const round = fc.record({
        fill: fc.record({ range: range(8), seed: fc.oneof(seed, fc.constant(0)), stride }),
        touched: range(page),
        touch: fc.record({
          write: fc.boolean(),
          order: fc.constantFrom('sequential', 'random'),
          pages: fc.option(fc.nat(100), { nil: undefined }),
          seed,
          stride,
        }),
        summed: range(8),
        readAt: fc.nat(mib - 256),
        readLength: fc.integer({ min: 1, max: 256 }),
      });
      const part = ({ offset, length }) => model.subarray(offset, offset + length);
      for (const step of fc.sample(round, { seed: 1, numRuns: 40 })) {
        const { fill, touched, touch, summed, readAt, readLength } = step;
        await vm.probe.fill({ ...fill.range, seed: fill.seed, stride: fill.stride });
        fillPattern(part(fill.range), fill.range.offset, fill.seed, fill.stride);
        await vm.probe.touch({ ...touched, ...touch });
        touchPattern(model, 0, { ...touched, ...touch });
        expect(await vm.probe.checksum(summed)).toBe(checksumOf(part(summed), summed.offset));
        expect(await vm.probe.read(readAt, readLength)).toEqual(part({ offset: readAt, length: readLength }));
      }
      const { mem_file_path } = await snapshot(vm, 'Full');
      expect(readFileSync(mem_file_path).subarray(arenaFileOffset).equals(model)).toBe(true);
    });

    test('gets its longest reply to a reader that is late', async () => {
      const vm = await boot(binary);
      await vm.probe.fill({ mib: 1, seed: 1 });
      const model = Buffer.alloc(256);
      fillPattern(model, 0, 1);
      const bytes = vm.probe.read(0, 256);
      await sleep(0);
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200);
      expect(await bytes).toEqual(model);
    });

    test('counts the pages that it touches', async () => {
      const { probe } = await boot(binary);
      expect(await probe.touch({ mib: 1, stride: 3 })).toMatchObject({ pages: 86 });
      expect(await probe.touch({ order: 'random', pages: 7 })).toMatchObject({ pages: 7 });
      expect(await probe.touch({ mib: 0 })).toMatchObject({ pages: 0 });
    });

    test('refuses what it cannot do, and carries on', async () => {
      const vm = await boot(binary);
      await expect(vm.probe.fill({ mib: 7, seed: 1 })).rejects.toThrow(/has 6291456 bytes/);
      await expect(vm.probe.read(6 * mib, 1)).rejects.toThrow(RangeError);
      await expect(vm.probe.discard({ mib: 1 })).rejects.toMatchObject({ code: 'UNSUPPORTED' });
      await expect(vm.probe.verifyWriter()).rejects.toMatchObject({ code: 'INVALID_STATE' });
      vm.console.write('noise '.repeat(50));
      vm.console.write('\n@abc?\n@abcf1 2 3 4 5 6 7 8\n@unfinished');
      expect(await vm.probe.checksum()).toBe(checksumOf(Buffer.alloc(6 * mib), 0));
    });

    test.for([1, 3])('keeps a consistent pattern across snapshots while %i vCPUs write', async (vcpus) => {
      let vm = await boot(binary, { vcpus });
      await vm.probe.startWriter({ mib: 1 });
      for (let generation = 0; generation < 3; generation++) {
        const { writes } = await vm.probe.verifyWriter();
        const files = await snapshot(vm, 'Full');
        expect(await vm.probe.verifyWriter()).toMatchObject({ consistent: true });
        await vm.close();
        vm = await restore(binary, files);
        await eventually(async () =>
          expect((await vm.probe.verifyWriter()).writes).toBeGreaterThan(writes + 512),
        );
        expect(await vm.probe.verifyWriter()).toMatchObject({ consistent: true });
      }
      const writes = await vm.probe.stopWriter();
      expect(await vm.probe.verifyWriter()).toEqual({ consistent: true, writes });
    });

    test("notices one wrong word in the writer's range", async () => {
      const { probe } = await boot(binary);
      await probe.startWriter({ mib: 1 });
      await eventually(async () => expect((await probe.verifyWriter()).writes).toBeGreaterThan(256));
      await probe.touch({ offset: 9 * page, length: page, write: true });
      expect(await probe.verifyWriter()).toMatchObject({ consistent: false });
    });

    test('sees a pause as a stall', async () => {
      const vm = await boot(binary);
      await vm.probe.startWriter({ mib: 1 });
      await vm.must('PATCH', '/vm', paused);
      await sleep(50);
      await vm.must('PATCH', '/vm', resumed);
      expect(await vm.probe.stall()).toBeGreaterThan(45);
    });

    test('finishes in the copy a command that a snapshot interrupted', async () => {
      const vm = await boot(binary, { memoryMiB: 34, track: true });
      const files = newFiles();
      // Where the pause lands is chance, so try until the snapshot holds the start of a fill but not its end.
      for (let seed = 1, isPartial = false; !isPartial; seed++) {
        const filling = vm.probe.fill({ seed });
        await sleep(seed % 4);
        await snapshot(vm, 'Diff', files);
        await filling;
        const arena = readFileSync(files.mem_file_path).subarray(arenaFileOffset);
        const isFilledAt = async (offset) =>
          (await vm.probe.read(offset, 8)).equals(arena.subarray(offset, offset + 8));
        isPartial = (await isFilledAt(0)) && !(await isFilledAt(arena.length - 8));
      }
      const copy = await restore(binary, files);
      expect(await copy.probe.checksum()).toBe(await vm.probe.checksum());
    });

    test('reads zeros from discarded pages, also when restored from a file', async () => {
      const vm = await boot(binary, { devices: balloon });
      const model = Buffer.alloc(6 * mib);
      await vm.probe.fill({ seed: 2 });
      fillPattern(model, 0, 2);
      await vm.probe.discard({ offset: page, length: 2 * mib });
      model.fill(0, page, page + 2 * mib);
      expect(await vm.probe.checksum()).toBe(checksumOf(model, 0));

      const copy = await restore(binary, await snapshot(vm, 'Full'));
      await copy.probe.discard({ offsetMiB: 5 });
      expect(await copy.probe.checksum()).toBe(checksumOf(model.fill(0, 5 * mib), 0));
    });

    test('floods its console with exactly the bytes asked for', async () => {
      const vm = await boot(binary);
      let printed = '';
      vm.console.on('data', (chunk) => (printed += chunk));
      await vm.probe.flood(5000);
      expect(printed).toMatch(/^\.{5000}=/);
    });

    test('ends the process with 0 when it reboots', async () => {
      const vm = await boot(binary);
      await vm.probe.reboot();
      expect(await vm.exited).toEqual({ code: 0, signal: null });
    });
  });
}
