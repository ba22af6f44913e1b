import type { SuiteResult, Table } from '../results.js';
import type { Summary } from '../sampling.js';

export function formatSuite({ tables, targets, skipped = [] }: SuiteResult): string {
  const verdicts = targets.map(({ name, value, bound, limit, met }) => [
    name,
    format(value),
    `${bound} ${limit}`,
    met ? 'met' : '**missed**',
  ]);
  const parts = tables.map((table) => `### ${table.title}\n\n${formatTable(table)}`);
  if (verdicts.length > 0) parts.push(grid(['Figure', 'Measured', 'Target', ''], verdicts));
  return [...parts, ...skipped.map((what) => `Skipped: ${what}.`)].join('\n\n');
}

/** Three significant digits. */
export function format(value: number | null): string {
  if (value === null || !Number.isFinite(value)) return '';
  return Math.abs(value) >= 1000 ? value.toFixed(0) : `${Number(value.toPrecision(3))}`;
}

function formatTable({ rows }: Table): string {
  const labels = Object.keys(rows[0]?.labels ?? {});
  const figures = [...new Set(rows.flatMap((row) => Object.keys(row.figures)))];
  const cells = rows.map((row) => [
    ...labels.map((name) => `${row.labels[name]}`),
    ...figures.map((name) => formatSummary(row.figures[name])),
    `${Math.max(...Object.values(row.figures).map(({ n }) => n))}`,
  ]);
  return grid([...labels, ...figures, 'n'], cells);
}

function formatSummary(summary: Summary | undefined): string {
  const [p50, p99] = [format(summary?.p50 ?? null), format(summary?.p99 ?? null)];
  return p50 === p99 ? p50 : `${p50} / ${p99}`;
}

function grid(head: readonly string[], rows: readonly string[][]): string {
  return [head, head.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');
}
