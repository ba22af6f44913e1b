// Depth-first search in one VM: checkpoint, try a move, and roll back when it leads nowhere.
// A move changes the guest's memory, and the goal is a checksum that three moves can reach.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { Host } from 'vmfork';
import { checksumOf, Probe, probeGuest, touchPattern } from 'vmfork/testing';
import { chooseFirecracker, dir } from './support/bench.js';

const moves = [2, 3, 5];
const maxDepth = 3;
const touchFor = (move) => ({ mib: 1, write: true, stride: move });

/** The checksum that these moves should give, worked out without a VM. */
function predict(path) {
  const model = Buffer.alloc(2 ** 20);
  for (const move of path) touchPattern(model, 0, touchFor(move));
  return checksumOf(model, 0);
}

const goal = predict([3, 5, 5]);

async function search(vm, probe, path) {
  const state = await probe.checksum({ mib: 1 });
  assert.equal(state, predict(path), 'an abandoned branch left a trace');
  if (state === goal) return path;
  if (path.length === maxDepth) return undefined;

  const point = await vm.checkpoint();
  try {
    for (const move of moves) {
      await probe.touch(touchFor(move));
      const found = await search(vm, probe, [...path, move]);
      if (found) return found;
      await vm.rollback(point);
    }
    return undefined;
  } finally {
    await point.close();
  }
}

const host = await Host.open({ dir: join(dir, 'store'), firecracker: await chooseFirecracker() });
try {
  const vm = await host.boot({ ...probeGuest, memoryMiB: 64 });
  // The VM's id and console survive a rollback, so one Probe serves the whole search.
  const path = await search(vm, new Probe(vm), []);
  assert.ok(path, 'the goal was not found');

  const deadEnds = await host.lineage.find({ vm: vm.id, reason: 'rolled-back' });
  assert.ok(deadEnds.length > 0);
  console.log(`Reached the goal by the moves ${path.join(', ')}, after ${deadEnds.length} rollbacks.`);
} finally {
  await host.close();
}
