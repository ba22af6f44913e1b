import { expect, test } from 'vitest';
import { balloon } from '../contract/steps.js';
import {
  discard,
  expectGuest,
  expectInstant,
  fill,
  firstInstant,
  fork,
  load,
  loadFrom,
  modelBytes,
  onEachBench,
  serve,
  writerRange,
} from './family.js';
import { eventually, expectCode, heldDrains, mib, page } from './setup.js';

onEachBench('a discarded page', (binary) => {
  const withBalloon = (options = {}) => firstInstant(binary, { devices: balloon, ...options });

  test('reads as zeros here and in later children, whether it was absent, read or written', async () => {
    const parent = await load(await withBalloon());
    await parent.probe.checksum({ offsetMiB: 1, mib: 1 });
    await fill(parent, 2 * mib, mib, 1);
    for (const start of [0, mib, 2 * mib]) await discard(parent, start + 3 * page, 37 * page);
    // The kernel lets a discard return once its event is read, which is before it is counted.
    await eventually(() => expect(parent.guest.stats().discardedBytes).toBe(3 * 37 * page));

    const untouched = await fork(parent);
    await untouched.drained;
    await expectGuest(parent);
    await expectGuest(await load(untouched));
    await expectInstant(await fork(parent));
  });

  test('keeps what is written to it afterwards, from capture to capture', async () => {
    const parent = await load(await withBalloon());
    for (let round = 1; round <= 3; round++) {
      await discard(parent, 5 * page, mib);
      await fill(parent, round * page, mib / 2, round, 3);
      const instant = await fork(parent);
      await instant.drained;
      await fill(parent, 0, mib, 10 + round, 5);
      await expectInstant(instant);
      await expectGuest(parent);
    }
  });

  test("is not brought back by the replay of a sibling's faults", async () => {
    const first = await withBalloon();
    const server = await serve(first.image, { replay: true });
    await expectGuest(await loadFrom(server, first));
    for (let round = 0; round < 4; round++) {
      const sibling = await loadFrom(server, first);
      await sibling.probe.touch({ length: (round + 1) * 20 * page });
      await discard(sibling, (round + 1) * 24 * page, mib);
      await expectGuest(sibling);
    }
  });

  test('does not stall the faults of another vCPU', async () => {
    const parent = await load(await withBalloon({ vcpus: 2 }));
    await parent.probe.startWriter(writerRange);
    for (let round = 0; round < 15; round++) {
      // Each capture protects the writer's pages anew, so it faults while the discards arrive.
      const instant = await fork(parent);
      await instant.close();
      await discard(parent, round * 50 * page, 20 * page);
      await fill(parent, round * 50 * page, 4 * page, round + 1);
    }
    await parent.probe.stopWriter();
    const child = await load(await fork(parent));
    for (const vm of [parent, child]) {
      await expectGuest(vm);
      expect((await vm.probe.verifyWriter()).consistent).toBe(true);
    }
  });

  test('fails a capture that had not saved it yet, and the next one holds everything', async () => {
    const parent = await load(await withBalloon());
    await fill(parent, 0, modelBytes, 1);
    const hold = await heldDrains();
    const instant = await fork(parent);
    const child = await load(instant);
    await discard(parent, 6 * mib, 2 * page);
    await expectCode(child.probe.checksum(), 'FIRECRACKER_EXITED');
    await expectCode(child.guest.closed, 'CAPTURE_FAILED', /discarded memory/);
    const next = await fork(parent);
    hold.release();
    await expectCode(instant.drained, 'CAPTURE_FAILED', /paused until/);
    await next.drained;
    await expectGuest(await load(next));
    await expectGuest(parent);
  });

  test('does no harm to a capture that does not need it from the guest', async () => {
    const parent = await load(await withBalloon());
    await fill(parent, 6 * mib, 2 * mib, 1);
    const hold = await heldDrains();
    const instant = await fork(parent);
    await discard(parent, 0, mib);
    await fill(parent, 6 * mib, mib, 2);
    await discard(parent, 6 * mib, mib);
    await expectInstant(instant);
    hold.release();
    await instant.drained;
    await expectInstant(instant);
    await expectInstant(await fork(parent));
  });
});
