import type { Colour, Paint } from '../output.js';
import type { Row } from './outline.js';

const marks = { run: '●', snapshot: '◆', fold: '…' } as const;
const stateColours: Readonly<Record<string, Colour>> = {
  running: 'green',
  suspended: 'yellow',
  kept: 'cyan',
  failed: 'red',
  lost: 'red',
};
const fills: Readonly<Partial<Record<Colour, string>>> = {
  green: '#d9f2d9',
  yellow: '#fff2c4',
  cyan: '#d4ecf7',
  red: '#f9d6d5',
};
const neutralFill = '#f2f2f2';
/** Below this depth a chain goes straight down, so that it stays on the screen. */
const maxChainDepth = 12;

export function drawForTerminal(rows: readonly Row[], paint: Paint): string[] {
  const indents: string[] = [];
  return rows.map((row, index) => {
    const above = row.parent === undefined ? undefined : (indents[row.parent] as string);
    const isChained = row.depth > maxChainDepth && row.isLast && row.parent === index - 1;
    const [branch, below] = isChained ? ['', ''] : row.isLast ? ['└─ ', '   '] : ['├─ ', '│  '];
    indents.push(above === undefined ? '' : above + below);
    const parts = [
      `${above === undefined ? '' : above + branch}${isChained ? '↓' : marks[row.kind]} ${paint('bold', row.title)}`,
      row.state && paint(stateColours[row.state] ?? 'dim', row.state),
      row.facts.length > 0 && paint('dim', row.facts.join(', ')),
      row.metadata,
    ];
    return parts.filter(Boolean).join('  ');
  });
}

export function drawGraphviz(rows: readonly Row[]): string[] {
  const styles = { run: 'rounded,filled', snapshot: 'filled', fold: 'rounded,dashed,filled' } as const;
  // Graphviz reads entities and backslash sequences inside quoted labels too.
  const escapeText = (text: string): string => text.replace(/["\\]/g, '\\$&').replaceAll('&', '&amp;');
  return [
    'digraph lineage {',
    '  rankdir=LR;',
    '  node [shape=box, fontname="sans-serif", fontsize=10];',
    ...rows.map((row, index) => {
      const label = linesOf(row).map(escapeText).join('\\n');
      return `  n${index} [label="${label}", style="${styles[row.kind]}", fillcolor="${fillOf(row)}"];`;
    }),
    ...edges(rows, (from, to) => `  n${from} -> n${to};`),
    '}',
  ];
}

export function drawMermaid(rows: readonly Row[]): string[] {
  // Labels are HTML, Markdown and TeX at once, so only what is special in none of them stays as it is.
  const escapeText = (text: string): string =>
    text.replace(/[^A-Za-z0-9 .,=-]/gu, (character) => `#${character.codePointAt(0)};`);
  return [
    // By default it breaks lines between a number and its unit.
    '%%{init: {"flowchart": {"wrappingWidth": 480, "nodeSpacing": 16}}}%%',
    'flowchart LR',
    ...rows.flatMap((row, index) => {
      const label = `"${linesOf(row).map(escapeText).join('<br>')}"`;
      return [
        row.kind === 'snapshot' ? `  n${index}[${label}]` : `  n${index}(${label})`,
        `  style n${index} fill:${fillOf(row)},color:#000${row.kind === 'fold' ? ',stroke-dasharray:4' : ''}`,
      ];
    }),
    ...edges(rows, (from, to) => `  n${from} --> n${to}`),
  ];
}

function linesOf({ title, state, facts, metadata }: Row): string[] {
  const words = [state, ...facts].filter(Boolean);
  const lines = Array.from({ length: Math.ceil(words.length / 3) }, (_, line) =>
    words.slice(3 * line, 3 * line + 3).join(', '),
  );
  return [title, ...lines, metadata].filter(Boolean);
}

function fillOf({ state }: Row): string {
  return fills[stateColours[state] ?? 'dim'] ?? neutralFill;
}

function edges(rows: readonly Row[], draw: (from: number, to: number) => string): string[] {
  return rows.flatMap(({ parent }, index) => (parent === undefined ? [] : [draw(parent, index)]));
}
