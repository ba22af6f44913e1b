import { spawnSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { drawForTerminal, drawGraphviz, drawMermaid } from '#lib/cli/tree/draw.js';
import { outline } from '#lib/cli/tree/outline.js';
import { linesOf, noTerminal, withProbe } from './setup.js';

const unpainted = (_colour, text) => text;
const noDot = spawnSync('dot', ['-V']).error ? ' (skipped: dot is not on PATH)' : '';
const markup = 'a"b\\n <b>&amp; $x$ `y` ]) -->\x1b[2J\n';
const node = (name, more = {}) => ({
  ...{ id: 'run-1', kind: 'run', vm: 'vm-0123456789abcdef', name, state: 'running', kept: false },
  ...{ sizes: null, timings: {}, details: null, metadata: {}, children: [], ...more },
});

test('a real lineage is drawn with sizes, timings and metadata, and its fan is folded', async () => {
  const { ok, json } = await withProbe();
  await ok('fork', 'box', '-n', '6', '--meta', 'reward=0.5');
  await ok('snapshot', 'create', 'box-5', 'best');
  await ok('kill', 'box-1');
  const drawn = await ok('tree', '--width', '2');
  expect(linesOf(drawn)).toEqual(
    [
      /^● box vm-\w{8} {2}running {2}\w+, boot .*s {2}simulated=true$/,
      /^└─ ◆ snap-\w{8} {2}(live|copy), pause .*s, first child .*s, all .*s$/,
      /^ {3}├─ ● box-2 .* running .* reward=0.5$/,
      /^ {3}├─ ● box-3 /,
      /^ {3}├─ ● box-5 /,
      /^ {3}│ {2}└─ ◆ best snap-\w{8} {2}kept {2}.*B own, .*B shared/,
      /^ {3}└─ … 3 more {2}2 running, 1 killed {2}reward=0.5$/,
    ].map((pattern) => expect.stringMatching(pattern)),
  );
  expect(linesOf(await ok('tree', '--all', '--width', '2'))).toHaveLength(9);
  expect(await json('tree', 'box-5', 'best')).toMatchObject([
    { name: 'box-5' },
    { name: 'best', kept: true },
  ]);
  expect(linesOf(await ok('tree', '--depth', '1', '--format', 'mermaid'))).toContain('  n0 --> n1');
});

test.skipIf(noTerminal)(`a terminal gets colours, unless NO_COLOR is set${noTerminal}`, async () => {
  const { onTerminal } = await withProbe();
  expect((await onTerminal(['tree']).done).stdout).toContain('\x1b[32mrunning');
  expect((await onTerminal(['tree'], { NO_COLOR: '1' }).done).stdout).toContain('  running  ');
});

test('a chain deeper than the call stack stays on the screen', () => {
  let tree = node('last');
  for (let depth = 0; depth < 20_000; depth++) tree = node('link', { children: [tree] });
  const lines = drawForTerminal(outline([tree], 8), unpainted);
  expect(lines).toHaveLength(20_001);
  expect(Math.max(...lines.map(({ length }) => length))).toBeLessThan(80);
});

test('a name stays text on a terminal and in Mermaid', () => {
  const rows = outline([node(markup)], 8);
  expect(drawForTerminal(rows, unpainted)[0]).toContain('-->\\u001b[2J\\u000a');
  const label = /^ {2}n0\("(.*)"\)$/.exec(drawMermaid(rows)[2])[1].split('<br>')[0];
  expect(label).not.toMatch(/["<>&$`\\]/);
  expect(label.replace(/#(\d+);/g, (_, code) => String.fromCodePoint(code))).toBe(rows[0].title);
});

test.skipIf(noDot)(`Graphviz draws a name as it is${noDot}`, () => {
  const rows = outline([node('parent', { children: [node(markup)] })], 8);
  const { stdout, stderr } = spawnSync('dot', ['-Tjson'], { input: drawGraphviz(rows).join('\n') });
  const { objects, edges } = JSON.parse(stdout);
  expect(objects[1]._ldraw_.find(({ op }) => op === 'T').text, String(stderr)).toBe(rows[1].title);
  expect(edges).toMatchObject([{ tail: 0, head: 1 }]);
});
