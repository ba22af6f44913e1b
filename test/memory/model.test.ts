// Random writes, discards, forks, drain steps, cancellations, failures and kills, against plain arrays.
import { expect, test } from 'vitest';
import { balloon } from '../contract/steps.js';
import {
  type Captured,
  discard,
  expectGuest,
  expectInstant,
  fill,
  firstInstant,
  fork,
  load,
  type Member,
  modelBytes,
  onEachBench,
} from './family.js';
import { heldDrains, isPending, limitFileSize, page } from './setup.js';

// Set VMFORK_MODEL_SEEDS for a longer search.
const seeds = Array.from({ length: Number(process.env.VMFORK_MODEL_SEEDS ?? 2) }, (_, index) => index + 1);

function randomFrom(seed: number): (below: number) => number {
  let state = Math.imul(seed, 0x9e3779b1);
  return (below) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * below);
  };
}

onEachBench('a family of VMs', (binary) => {
  test.each(seeds)('holds what its models hold, with seed %i', async (seed) => {
    const random = randomFrom(seed);
    const pick = <Item>(items: Item[]) => items[random(items.length)];
    const take = <Item>(items: Item[]) => items.splice(random(items.length), 1)[0];
    const vms: Member[] = [await load(await firstInstant(binary, { devices: balloon }))];
    const instants: Captured[] = [];
    const hold = await heldDrains();

    const randomRange = (): [number, number] => {
      const first = random(modelBytes / page);
      return [first * page, Math.min(1 + random(pick([3, 40, 700])), modelBytes / page - first) * page];
    };
    const drain = async () => {
      const all = Promise.allSettled(instants.map(({ drained }) => drained));
      do await hold.step();
      while (await isPending(all));
    };
    const write = () => fill(pick(vms), ...randomRange(), random(5) && random(1000), 1 + random(3));
    const capture = async () => void instants.push(await fork(pick(vms)));
    /** What VMs run on, and so must be drained before a parent may end or discard. */
    const inUse = new Set<Captured>();
    const drainInUse = async () => {
      const all = Promise.all([...inUse].map(({ drained }) => drained));
      while (await isPending(all)) await hold.step();
      await all;
      inUse.clear();
    };

    const actions = [
      ...[write, write, write, write, capture, capture, capture],
      () => hold.step(),
      () => expectGuest(pick(vms)),
      async () => instants.length > 0 && expectInstant(pick(instants)),
      async () => instants.length > 0 && take(instants).close(),
      async () => {
        if (instants.length === 0) return;
        const instant = pick(instants);
        inUse.add(instant);
        vms.push(await load(instant, { fillBytes: pick([undefined, page, 64 * page]) }));
      },
      async () => {
        await drainInUse();
        await drain();
        if (vms.length > 2 && random(2)) await take(vms).guest.close();
        else await discard(pick(vms), ...randomRange());
      },
      async () => {
        await drainInUse();
        const lift = limitFileSize(100 * page);
        await drain();
        lift();
        for (const instant of [...instants]) {
          await instant.drained.catch((error) => {
            expect(error.code).toBe('DISK_FULL');
            instants.splice(instants.indexOf(instant), 1);
          });
        }
      },
    ];
    for (let turn = 0; turn < 70; turn++) await pick(actions)();

    for (const vm of vms) instants.push(await fork(vm));
    for (const instant of instants) await expectInstant(instant);
    hold.release();
    for (const instant of instants) {
      await instant.image.waitUntilDrained();
      await expectInstant(instant);
    }
    for (const vm of vms) await expectGuest(vm);
  });
});
