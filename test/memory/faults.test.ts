import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { touchPattern } from 'vmfork/testing';
import { paused, resumed, start } from '../contract/steps.js';
import {
  expectGuest,
  expectInstant,
  expectKilled,
  fill,
  firstInstant,
  fork,
  load,
  loadFrom,
  loadRequest,
  modelBytes,
  onEachBench,
  serve,
} from './family.js';
import { descriptors, eventually, expectCode, memoryFile, mib, open, page } from './setup.js';

/** The CPU time of the addon's threads, in clock ticks. */
function engineTicks(): number {
  const threads = readdirSync('/proc/self/task')
    .map((id) => readFileSync(`/proc/self/task/${id}/stat`, 'utf8').split(' '))
    .filter((fields) => fields[1].startsWith('(vmfork'));
  expect(threads).not.toEqual([]);
  return threads.reduce((sum, fields) => sum + Number(fields[13]) + Number(fields[14]), 0);
}

onEachBench('a served guest', (binary) => {
  test.each([undefined, page, 16 * page, 2 * mib])(
    'gets the right bytes with fillBytes %s, around present pages and up to its last page',
    async (fillBytes) => {
      const first = await firstInstant(binary, { vcpus: 2 });
      const parent = await load(first, { fillBytes });
      const plan = {
        length: modelBytes,
        write: true,
        order: 'random',
        stride: 7,
        pages: 99,
        seed: 1,
      } as const;
      await parent.probe.touch(plan);
      touchPattern(parent.model, 0, plan);
      const last = { offset: (await parent.probe.info()).arenaBytes - page, length: page };
      await parent.probe.fill({ ...last, seed: 2 });

      const child = await load(await fork(parent), { fillBytes });
      expect(await child.probe.checksum(last)).toBe(await parent.probe.checksum(last));
      await expectGuest(child);
      await expectGuest(parent);
    },
  );

  test.each([true, false])(
    'is captured whole after it has cooled, with protectAhead %s',
    async (protectAhead) => {
      const parent = await load(await firstInstant(binary, { memoryMiB: 64 }), { protectAhead });
      await fill(parent, 0, modelBytes, 1);
      // A small working set is left writable, so the guest writes far beyond the model too.
      await parent.probe.fill({ offsetMiB: 16, mib: 40, seed: 1 });
      const writable = () => parent.guest.stats().writableBytes;
      if (protectAhead) await eventually(() => expect(writable()).toBeLessThanOrEqual(16 * mib));
      else expect(writable()).toBeGreaterThanOrEqual(modelBytes + 40 * mib);
      expect(parent.guest.stats().dirtyBytes).toBeGreaterThanOrEqual(modelBytes + 40 * mib);
      await fill(parent, 0, 4 * mib, 2, 9);
      const instant = await fork(parent);
      await fill(parent, 0, modelBytes, 3);
      await expectInstant(instant);
    },
  );

  test('counts its faults, bytes and captures, and keeps the counts after its end', async () => {
    const parent = await load(await firstInstant(binary));
    await expectGuest(parent);
    const read = parent.guest.stats();
    expect(read).toMatchObject({ captures: 0, discardedBytes: 0, preservedBytes: 0, replayedBytes: 0 });
    expect(read.missingFaults).toBeGreaterThan(0);
    expect(read.filledBytes).toBeGreaterThanOrEqual(modelBytes);
    expect(read.filledBytes).toBeLessThanOrEqual(12 * mib);

    await (await fork(parent)).drained;
    await fill(parent, 0, 2 * mib, 1);
    const written = parent.guest.stats();
    expect(written.writeFaults).toBeGreaterThan(read.writeFaults);
    expect(written.dirtyBytes).toBeGreaterThanOrEqual(2 * mib);
    expect(written.dirtyBytes).toBeLessThan(modelBytes);
    expect(written.writableBytes).toBeLessThanOrEqual(written.dirtyBytes);
    await parent.must('PATCH', '/vm', paused);
    // A write fault that the pause interrupted may be served after the freeze, and dirties its block again.
    let taken = 1;
    await eventually(async () => {
      await (await parent.guest.freeze()).close();
      expect(parent.guest.stats()).toMatchObject({ captures: ++taken, dirtyBytes: 0, writableBytes: 0 });
    });

    await parent.guest.close();
    const { faults, missingFaults, writeFaults, captures, latency } = parent.guest.stats();
    expect([faults, captures]).toEqual([missingFaults + writeFaults, taken]);
    expect(latency.histogram.reduce((sum, { count }) => sum + count, 0)).toBe(faults);
    const bounds = latency.histogram.map(({ upToUs }) => upToUs);
    expect(bounds).toEqual([...new Set(bounds)].sort((a, b) => a - b));
    expect(latency.maxUs).toBe(bounds.at(-1));
    const countUpTo = (us) => latency.histogram.reduce((sum, b) => sum + (b.upToUs <= us ? b.count : 0), 0);
    for (const [us, share] of [
      [latency.p50Us, 0.5],
      [latency.p99Us, 0.99],
    ]) {
      expect(countUpTo(us)).toBeGreaterThanOrEqual(share * faults);
      expect(countUpTo(us - 0.001)).toBeLessThan(share * faults);
    }
  });

  test.each([true, false])(
    "is filled ahead from a sibling's faults only if replay is on (%s)",
    async (replay) => {
      const first = await firstInstant(binary);
      const server = await serve(first.image, { replay });
      const siblings = [];
      for (let index = 0; index < 2; index++) {
        siblings.push(await loadFrom(server, first));
        await siblings[index].probe.touch({ mib: 4, order: 'random', stride: 32 });
        await expectGuest(siblings[index]);
      }
      expect(siblings.map(({ guest }) => guest.stats().replayedBytes > 0)).toEqual([false, replay]);
    },
  );

  test('costs no CPU while it is idle, and a burst afterwards is served', async () => {
    const vm = await load(await firstInstant(binary));
    await vm.must('PATCH', '/vm', paused);
    await eventually(async () => {
      const before = engineTicks();
      await sleep(200);
      expect(engineTicks()).toBe(before);
    });
    await vm.must('PATCH', '/vm', resumed);
    await expectGuest(vm);
  });

  test('is served before anyone accepts it, and after its server and image are closed', async () => {
    const first = await firstInstant(binary);
    const server = await serve(first.image);
    const vm = await start(binary);
    await vm.must('PUT', '/snapshot/load', loadRequest(first.vmstate, server));
    await vm.probe.ping();
    await server.close();
    await first.image.close();
    await expectGuest({ ...vm, model: first.model });

    const guest = await server.accept();
    await Promise.all([guest.close(), guest.close()]);
    await expectKilled(vm);
    await guest.closed;
    expect(guest.hasEnded).toBe(true);
  });

  test('is killed, not left hanging, if the image has another size than its vmstate', async () => {
    const first = await firstInstant(binary);
    const server = await serve(await open(memoryFile((13 * mib) / page)));
    const vm = await start(binary);
    const loading = Promise.allSettled([
      vm.request('PUT', '/snapshot/load', loadRequest(first.vmstate, server)),
    ]);
    await expectCode(server.accept(), 'INVALID_FILE', new RegExp(`${12 * mib} .* ${13 * mib}`));
    await expectKilled(vm);
    await loading;
  });

  test('leaves no descriptor behind when it is killed amid its faults', async () => {
    const first = await firstInstant(binary);
    const server = await serve(first.image);
    const ours = /userfaultfd|pidfd|pipe:|socket:/;
    const before = descriptors(ours).length;
    for (let round = 0; round < 12; round++) {
      const vm = await loadFrom(server, first);
      const reading = Promise.allSettled([vm.probe.checksum()]);
      await sleep(round % 4);
      await (round % 2 ? vm.guest.close() : vm.close());
      await vm.guest.closed;
      await vm.close();
      await reading;
    }
    await eventually(() => expect(descriptors(ours).length).toBeLessThanOrEqual(before));
  });
});
