import { readdir } from 'node:fs/promises';
import type { Lab } from '../lab.js';
import { atMost, type Row, type SuiteResult } from '../results.js';
import { type Figures, single, summariseEach } from '../sampling.js';
import { memoryOf } from '../system.js';
import { startDriver } from './driver.js';
import { serveSimulated } from './served.js';

interface Totals {
  streams: number;
  requests: number;
  failed: number;
  killedClients: number;
}

type Use = Record<'memoryMiB' | 'descriptors', number>;

export async function endurance(lab: Lab): Promise<SuiteResult> {
  const [sandboxes, clients, meanGapSeconds] = lab.quick ? [4, 2, 0.1] : [500, 10, 3];
  const seconds = lab.enduranceSeconds ?? (lab.quick ? 0 : 600);
  lab.progress(`${sandboxes} sandboxes for ${seconds} s`);
  await using served = await serveSimulated(lab);
  await using python = startDriver('endurance.py', [sandboxes, clients, meanGapSeconds], served.env);

  // Each answer comes when a client has been killed and replaced, so every sample sees all streams open.
  let totals = await python.ask<Totals>();
  const samples: Use[] = [];
  const start = performance.now();
  while (samples.length < 4 || performance.now() - start < 1000 * seconds) {
    totals = await python.ask<Totals>();
    samples.push(await useOf(served.pids));
  }
  const { streams, ...counts } = { ...totals, seconds: (performance.now() - start) / 1000 };

  const quarterOf = (index: number): Row & { figures: Figures<keyof Use> } => {
    const edge = (at: number): number => Math.floor((at * samples.length) / 4);
    return {
      labels: { quarter: index + 1 },
      figures: summariseEach(samples.slice(edge(index), edge(index + 1))),
    };
  };
  // The first quarter is no baseline, since Node's heap and compiled code are still growing to their size.
  const growth = (name: keyof Use): number => quarterOf(3).figures[name].p50 / quarterOf(1).figures[name].p50;
  const figures = Object.fromEntries(Object.entries(counts).map(([name, value]) => [name, single(value)]));
  return {
    tables: [
      {
        title: 'Clients killed at random, on the simulator with agents on the host',
        rows: [{ labels: { sandboxes, streams }, figures }],
      },
      { title: 'The daemon and the gateway meanwhile', rows: [0, 1, 2, 3].map(quarterOf) },
    ],
    targets: [
      atMost(0, 'Failed requests (simulator)', totals.failed),
      atMost(1.1, "The server's memory in the last quarter, over the second", growth('memoryMiB')),
      atMost(1.02, "The server's descriptors in the last quarter, over the second", growth('descriptors')),
    ],
  };
}

async function useOf(pids: readonly number[]): Promise<Use> {
  const open = await Promise.all(pids.map((pid) => readdir(`/proc/${pid}/fd`)));
  return { memoryMiB: (await memoryOf(pids)).anonymousMiB, descriptors: open.flat().length };
}
