import { type Command, Option } from 'commander';
import { listEveryVm } from '../../daemon/inventory.js';
import { pickAll } from '../../daemon/names.js';
import type { LineageRecord, Store } from '../../index.js';
import { action, type Context, examples, openStore } from '../context.js';
import { drawForTerminal, drawGraphviz, drawMermaid } from '../tree/draw.js';
import { loadTrees, outline, type TreeNode } from '../tree/outline.js';
import { integerFrom } from '../values.js';

interface TreeOptions {
  format: 'text' | 'dot' | 'graphviz' | 'mermaid';
  depth?: number;
  width: number;
  all?: boolean;
}

const drawers = { text: drawForTerminal, dot: drawGraphviz, graphviz: drawGraphviz, mermaid: drawMermaid };

export function addTree(program: Command): void {
  program
    .command('tree')
    .description('draw which VM came from which snapshot, with sizes, timings and metadata')
    .argument('[root...]', 'VMs or snapshots to start from (default: everything)')
    .addOption(
      new Option('-f, --format <format>', 'dot is for Graphviz')
        .choices(Object.keys(drawers))
        .default('text'),
    )
    .option('--depth <levels>', 'how far to go down', integerFrom(0, 2 ** 31))
    .option('--width <leaves>', 'how many of a wide fan to show', integerFrom(0, 2 ** 31), 8)
    .option('-a, --all', 'fold nothing')
    .addHelpText(
      'after',
      examples('vmfork tree', 'vmfork tree box --all', 'vmfork tree --format dot | dot -Tsvg > lineage.svg'),
    )
    .action(action(tree));
}

async function tree(context: Context, words: string[], options: TreeOptions): Promise<void> {
  const { output, signal } = context;
  if (output.isJson && options.format !== 'text')
    throw new TypeError('Give --json or --format, but not both.');
  await using store = await openStore(context);
  output.progress('Reading the lineage');
  const roots =
    words.length > 0 ? await findRoots(store, words, signal) : await store.lineage.roots({ signal });
  const loaded = await loadTrees(store, roots, { maxDepth: options.depth, signal });
  const below = new Set(flatten(loaded.flatMap(({ children }) => children)).map(({ id }) => id));
  const trees = loaded.filter(({ id }) => !below.has(id));
  // A list, since nested JSON cannot be as deep as a lineage can.
  const records = flatten(trees).map(({ children: _, ...record }) => record);
  const width = options.all ? Number.POSITIVE_INFINITY : options.width;
  await output.result(records, () => drawers[options.format](outline(trees, width), output.paint));
  if (trees.length === 0) output.remark('No VM has run in this store. See "vmfork start --help".');
}

/** A VM stands for all of its runs, since a rollback can move it to another branch. */
async function findRoots(store: Store, words: string[], signal: AbortSignal): Promise<LineageRecord[]> {
  const vms = await listEveryVm(store, signal);
  const kept = await store.snapshots.list({ signal });
  const passing = (await store.lineage.find({ kind: 'snapshot', kept: false }, { signal })).map(({ id }) => ({
    id,
    name: null,
  }));
  // A name that both have stands for the snapshot, from which the VM most likely started.
  const names = new Set(kept.map(({ name }) => name));
  const candidates = [
    ...vms.map(({ id, name }) => ({ id, name: names.has(name) ? null : name })),
    ...kept,
    ...passing,
  ];
  const roots: LineageRecord[] = [];
  for (const id of new Set(pickAll(words, candidates, 'VM or snapshot').map(({ id }) => id))) {
    roots.push(
      ...(id.startsWith('vm-')
        ? await store.lineage.find({ vm: id }, { signal })
        : [await store.lineage.get(id, { signal })]),
    );
  }
  return roots;
}

/** Parents come before their children. */
function flatten(trees: readonly TreeNode[]): TreeNode[] {
  const nodes = [...trees];
  for (const node of nodes) for (const child of node.children) nodes.push(child);
  return nodes;
}
