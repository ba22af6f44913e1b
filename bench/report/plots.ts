import type { Results, Row } from '../results.js';
import { type Chart, lineChart } from './svg.js';

type Suite = Results['suites'][string];

/** The plots that the results allow, by file name. */
export function plotsOf({ suites: { dirty, faults } }: Results): Map<string, string> {
  const plots = new Map<string, string>();
  const add = (name: string, chart: Chart): void => {
    if (chart.series.length > 0) plots.set(`${name}.svg`, lineChart(chart));
  };
  if (dirty) {
    const overDirtyMemory = (title: string, children: number, figure: string): Chart => ({
      title,
      caption: captionOf(dirty),
      xLabel: 'Dirty memory, MiB',
      yLabel: 'Milliseconds, median',
      ...pivot(
        rowsOf(dirty).filter(({ labels }) => labels.children === children),
        'method',
        'dirtyMiB',
        figure,
      ),
    });
    const mark = { value: 100, label: '100 ms' };
    add('one-child', { ...overDirtyMemory("From the call to one child's reply", 1, 'replyMs'), mark });
    add('sixteen-children', {
      ...overDirtyMemory('From the call to the last reply of 16 children', 16, 'replyMs'),
      mark,
    });
    add(
      'stall',
      overDirtyMemory("The longest stall that the parent's guest sees, with one child", 1, 'stallMs'),
    );
  }
  if (faults) {
    const rows = rowsOf(faults).filter(
      ({ labels }) => labels.cache === 'warm' && /^lazy(,|$)/.test(`${labels.memory}`),
    );
    const chart = pivot(rows, 'access', 'memory', 'usPerPage');
    const ticks = chart.ticks.map((tick) => /\d+ KiB/.exec(tick)?.[0] ?? 'adaptive');
    add('fill-size', {
      title: 'A first touch in lazy memory',
      caption: captionOf(faults),
      xLabel: 'Fill size',
      yLabel: 'Microseconds per page, median',
      ...chart,
      ticks,
    });
  }
  return plots;
}

function rowsOf({ tables }: Suite): Row[] {
  return tables.flatMap(({ rows }) => rows);
}

function captionOf({ host, guest }: Suite): string {
  return `${host.firecracker}; ${guest}; ${host.cores} cores, ${host.cpu}; KVM: ${host.kvm}`;
}

function pivot(
  rows: readonly Row[],
  seriesLabel: string,
  tickLabel: string,
  figure: string,
): Pick<Chart, 'ticks' | 'series'> {
  const distinct = (label: string): string[] => [...new Set(rows.map(({ labels }) => `${labels[label]}`))];
  const ticks = distinct(tickLabel);
  const at = (name: string, tick: string): number | undefined =>
    rows.find(({ labels }) => `${labels[seriesLabel]}` === name && `${labels[tickLabel]}` === tick)?.figures[
      figure
    ]?.p50;
  return {
    ticks,
    series: distinct(seriesLabel).map((name) => ({ name, values: ticks.map((tick) => at(name, tick)) })),
  };
}
