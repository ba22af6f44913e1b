import type { Vm } from 'vmfork';
import { bootVm, pageBytes, probeOf } from '../guest.js';
import { type Lab, openDefaultHost } from '../lab.js';
import { atMost, type SuiteResult } from '../results.js';
import { elapsedMs, inTurns, summarise } from '../sampling.js';

const sliceBytes = 4 * pageBytes;

/** A VM on a store of its own, whose every snapshot is kept. */
interface Chain extends AsyncDisposable {
  /** Adds a link, and gives the milliseconds of its keep. */
  extend(): Promise<number>;
}

/** Keeps from depth 1000 on, against those around depth 10 of new chains. */
export async function keepsAtDepth(lab: Lab): Promise<SuiteResult> {
  const [depth, shallowChains, keepsEach] = lab.quick ? [20, 1, 1] : [1000, 10, 10];
  lab.progress(`a chain of ${depth} kept snapshots`);
  await using deep = await openChain(lab, depth - 1);
  const pairs: [number, number][] = [];
  for (let chain = 0; chain < shallowChains; chain++) {
    await using shallow = await openChain(lab, 10 - Math.ceil(keepsEach / 2));
    for (let keep = 0; keep < keepsEach; keep++) pairs.push(await inTurns(keep, deep.extend, shallow.extend));
  }
  const figures = {
    deepMs: summarise(pairs.map(([ms]) => ms)),
    shallowMs: summarise(pairs.map(([, ms]) => ms)),
  };
  return {
    tables: [{ title: 'A keep', rows: [{ labels: { depth }, figures }] }],
    targets: [
      atMost(1.5, 'A keep at depth 1000, over one at depth 10', figures.deepMs.p50 / figures.shallowMs.p50),
    ],
  };
}

async function openChain(lab: Lab, links: number): Promise<Chain> {
  const opened = await openDefaultHost(lab);
  try {
    const extend = linkerOf(await bootVm(opened.host, lab.guest, 64));
    await opened.host.warm();
    for (let link = 0; link < links; link++) await extend();
    return { ...opened, extend };
  } catch (error) {
    await opened[Symbol.asyncDispose]();
    throw error;
  }
}

/** Each link changes a slice of its own, so that none hides an earlier one. */
function linkerOf(vm: Vm): Chain['extend'] {
  const probe = probeOf(vm);
  let depth = 0;
  return async () => {
    depth++;
    await probe.fill({ offset: depth * sliceBytes, length: sliceBytes, seed: depth });
    await using snapshot = await vm.checkpoint();
    return await elapsedMs(() => snapshot.keep({ name: `depth ${depth}` }));
  };
}
