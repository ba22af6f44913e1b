import { setTimeout as sleep } from 'node:timers/promises';
import type { Host, Vm } from 'vmfork';
import { bootVm, probeOf } from '../guest.js';
import { effort, type Lab, openDefaultHost } from '../lab.js';
import { atMost, type SuiteResult } from '../results.js';
import { inTurns, sample } from '../sampling.js';
import { startDriver } from './driver.js';
import { serve } from './served.js';

const count = 16;

/** The parents are idle, which makes the fork quick and so the server's share of it large. */
export async function forksThroughServer(lab: Lab): Promise<SuiteResult> {
  lab.progress(`a fork of ${count}`);
  const [filledMiB, settleMs, warmUps] = lab.quick ? [8, 0, 0] : [128, 1500, 5];
  const keepImage = async (host: Host): Promise<void> => {
    await using vm = await bootVm(host, lab.guest, 2 * filledMiB);
    await probeOf(vm).fill({ mib: filledMiB, seed: 1 });
    await (await vm.snapshot({ name: 'image' })).close();
  };
  await using served = await serve(lab, lab.firecracker, keepImage);
  await using python = startDriver('forks.py', [count], served.env);
  await using opened = await openDefaultHost(lab);
  await keepImage(opened.host);
  await using restored = await opened.host.restore('image');

  // No request fills the server's pool, so both pools get the same time to fill by themselves.
  const server = (): Promise<number> => sleep(settleMs).then(() => python.ask<number>());
  const library = async (): Promise<number> => {
    await sleep(settleMs);
    const start = performance.now();
    await using _fork = await (restored.children[0] as Vm).fork({ count });
    return performance.now() - start;
  };
  for (let turn = 0; turn < warmUps; turn++) await inTurns(turn, server, library);
  const figures = await sample(effort(lab, 40), async (turn) => {
    const [serverMs, libraryMs] = await inTurns(turn, server, library);
    return { serverMs, libraryMs };
  });
  const ratio = figures.serverMs.p50 / figures.libraryMs.p50;
  return {
    tables: [{ title: 'A fork through the server', rows: [{ labels: { children: count }, figures }] }],
    targets: [atMost(1.15, `A fork of ${count} through the server, over the library's`, ratio)],
  };
}
