import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { Family } from './family.js';
import {
  bytesHeld,
  childPids,
  diskServerPids,
  eventually,
  faultySimulator,
  onEachBench,
  openHost,
} from './setup.js';

// For a longer search: VMFORK_TEST_SEEDS=2-50 npx vitest run test/vm/model
const [firstSeed, lastSeed = firstSeed] = (process.env.VMFORK_TEST_SEEDS ?? '1').split('-').map(Number);
const seeds = Array.from({ length: lastSeed - firstSeed + 1 }, (_, index) => firstSeed + index);

const weights = {
  write: 8,
  writeDisk: 6,
  scatter: 4,
  read: 4,
  discard: 2,
  reclaim: 2,
  fork: 3,
  forkPaused: 1,
  forkTwiceAtOnce: 1,
  overlap: 2,
  abandonCapture: 1,
  abortFork: 2,
  checkpoint: 2,
  release: 1,
  keep: 2,
  delete: 1,
  restore: 2,
  rollback: 2,
  suspend: 1,
  wake: 1,
  kill: 1,
  crash: 2,
  reap: 1,
  gc: 1,
  reopen: 1,
};

/** Deals shuffled decks, so that every seed does everything. Gives the number of failures that it allowed. */
async function play(
  binary: string,
  seed: number,
  hostOptions = {},
  allowedFailure?: RegExp,
): Promise<number> {
  const family = new Family(await openHost(binary, hostOptions), seed, hostOptions);
  const history: string[] = [];
  let failures = 0;
  try {
    for (let round = 0; round < 2; round++) {
      const deck = Object.entries(weights).flatMap(([move, count]) => Array(count).fill(move));
      while (deck.length > 0) {
        const [move] = deck.splice(family.random(deck.length), 1);
        history.push(move);
        await family.balance();
        await family[move]().catch((error) => {
          if (!allowedFailure?.test(error.message)) throw error;
          failures++;
        });
        for (const { vm } of family.members) {
          const exit = vm.state === 'exited' && (await vm.exited);
          expect({ state: vm.state, exit }).toEqual({ state: 'running', exit: false });
        }
      }
    }
    await family.end();
  } catch (cause) {
    throw new Error(`Seed ${seed} failed after ${history.join(' ')}`, { cause });
  }
  expect(childPids()).toEqual(diskServerPids());
  await eventually(() => expect(bytesHeld(family.host)).toBe(0));
  return failures;
}

onEachBench((binary) => {
  test.each(seeds)('every VM and snapshot of a family equals its plain array (seed %i)', async (seed) => {
    expect(await play(binary, seed)).toBe(0);
  });
});

test.each(seeds)('the same holds on a simulator whose disks are cloned (seed %i)', async (seed) => {
  expect(await play(simulator, 2000 + seed, { disks: 'cloned' })).toBe(0);
});

test.each(seeds)('the same holds on a simulator whose calls fail (seed %i)', async (seed) => {
  const { binary } = faultySimulator('fail-create@3,fail-resume@2,fail-memory-sync@2,fail-memory-write@4');
  const injected = /simulated fault|Input\/output error|No space left/;
  expect(await play(binary, 1000 + seed, {}, injected)).toBeGreaterThan(0);
});
