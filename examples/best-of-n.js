// Best-of-N rollouts: fork, let each child try something, record the rewards, and go on from the best.
// Here a rollout fills memory from a seed, and its reward is the number of one bits in the checksum.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { Host } from 'vmfork';
import { checksumOf, fillPattern, Probe, probeGuest } from 'vmfork/testing';
import { chooseFirecracker, dir } from './support/bench.js';

const rounds = 3;
const count = 8;
const rewardOf = (checksum) => BigInt(`0x${checksum}`).toString(2).replaceAll('0', '').length;

const host = await Host.open({ dir: join(dir, 'store'), firecracker: await chooseFirecracker() });
try {
  let vm = await host.boot({ ...probeGuest, memoryMiB: 64 });

  for (let round = 0; round < rounds; round++) {
    const seedOf = (index) => 1 + round * count + index;
    const fork = await vm.fork({ count, each: (index) => ({ metadata: { round, seed: seedOf(index) } }) });
    const rewards = await Promise.all(
      fork.children.map(async (child, index) => {
        const probe = new Probe(child);
        await probe.fill({ offsetMiB: round, mib: 1, seed: seedOf(index) });
        const reward = rewardOf(await probe.checksum({ mib: rounds }));
        await host.lineage.update(child.id, { reward });
        return reward;
      }),
    );

    const [best] = await host.lineage.find({ parent: fork.snapshot.id, orderBy: 'reward', descending: true });
    assert.equal(best.metadata.reward, Math.max(...rewards));
    console.log(`Round ${round}: rewards ${rewards.join(' ')}; seed ${best.metadata.seed} wins.`);

    const winner = fork.take(host.vms.get(best.vm));
    await fork.close(); // kills the other children
    await vm.close();
    vm = winner;
  }

  // The lineage alone tells how the winner came about: replaying it on a plain array gives the same memory.
  const history = [await host.lineage.get(vm.id), ...(await host.lineage.ancestors(vm.id))];
  const choices = history.map((record) => record.metadata).filter((metadata) => 'reward' in metadata);
  const model = Buffer.alloc(rounds * 2 ** 20);
  for (const { round, seed } of choices) {
    fillPattern(model.subarray(round * 2 ** 20, (round + 1) * 2 ** 20), round * 2 ** 20, seed);
  }
  assert.equal(choices.length, rounds);
  assert.equal(await new Probe(vm).checksum({ mib: rounds }), checksumOf(model, 0));
  console.log(`The winner holds the work of all ${rounds} rounds.`);
} finally {
  // In TypeScript, or from Node 24, `await using host = await Host.open()` replaces this block.
  await host.close();
}
