import { unless } from '../../base/errors.js';
import { byName, shortId } from '../../daemon/names.js';
import type { LineageReference, LineageTree, SnapshotInfo, Store, SuspendedVm } from '../../index.js';
import { formatBytes, formatMetadata, formatMs, plain, shorten } from '../text.js';

export interface Sizes {
  memoryBytes: number;
  ownBytes: number;
  sharedBytes: number;
}

/** A lineage record, with what the store knows beside it. */
export interface TreeNode extends LineageTree {
  /** For a run: `running`, `suspended` while it still is, or else how it ended. For a snapshot: `kept` or empty. */
  state: string;
  /** Only what is on disk has sizes. */
  sizes: Sizes | null;
  children: TreeNode[];
}

/** One line or box of a drawing. All of its text is free of controls. */
export interface Row {
  /** The index of an earlier row. */
  parent: number | undefined;
  depth: number;
  isLast: boolean;
  kind: 'run' | 'snapshot' | 'fold';
  title: string;
  state: string;
  facts: string[];
  metadata: string;
}

const timingNames = {
  bootMs: 'boot',
  startMs: 'start',
  pauseMs: 'pause',
  firstChildMs: 'first child',
  totalMs: 'all',
};
const maxNameLength = 60;

export async function loadTrees(
  store: Store,
  roots: readonly LineageReference[],
  options: { maxDepth?: number; signal: AbortSignal },
): Promise<TreeNode[]> {
  const kept = new Map<string, SnapshotInfo>();
  for (const info of await store.snapshots.list({ signal: options.signal })) kept.set(info.id, info);
  const suspended = new Map<string, SuspendedVm>(
    (await store.listSuspended()).map((vm) => [vm.snapshot, vm]),
  );
  const sleeping = new Set<string | null>();
  for (const id of suspended.keys())
    sleeping.add(
      (await store.lineage.get(id, { signal: options.signal }).catch(unless('NOT_FOUND')))?.parent ?? null,
    );

  const trees: TreeNode[] = [];
  for (const root of roots) trees.push((await store.lineage.tree(root, options)) as TreeNode);
  const nodes = [...trees];
  for (const node of nodes) {
    for (const child of node.children) nodes.push(child);
    const stored = kept.get(node.id) ?? suspended.get(node.id);
    node.sizes = stored
      ? { memoryBytes: stored.memoryBytes, ownBytes: stored.ownBytes, sharedBytes: stored.sharedBytes }
      : null;
    if (node.kind === 'snapshot') {
      node.name = kept.get(node.id)?.name ?? node.name;
      node.state = node.kept ? 'kept' : '';
    } else {
      const reason = node.ended?.reason ?? 'running';
      node.state = reason === 'suspended' && !sleeping.has(node.id) ? 'was suspended' : reason;
    }
  }
  return trees;
}

/** The rows of a drawing, each parent before its children. Of a fan, `width` leaves are shown. */
export function outline(trees: readonly TreeNode[], width: number): Row[] {
  const rows: Row[] = [];
  type Position = Pick<Row, 'parent' | 'depth' | 'isLast'>;
  // A lineage can be deeper than the call stack.
  const stack: [TreeNode | TreeNode[], Position][] = trees
    .map((tree): [TreeNode, Position] => [tree, { parent: undefined, depth: 0, isLast: true }])
    .reverse();
  for (let next = stack.pop(); next; next = stack.pop()) {
    const [item, position] = next;
    const parent =
      rows.push({ ...position, ...(Array.isArray(item) ? describeFold(item) : describe(item)) }) - 1;
    const children = Array.isArray(item) ? [] : fold(inOrder(item.children), width);
    for (const [index, child] of children.reverse().entries()) {
      stack.push([child, { parent, depth: position.depth + 1, isLast: index === 0 }]);
    }
  }
  return rows;
}

/** The children of a fork are recorded as each starts, which is not the order of their names. */
function inOrder(children: readonly TreeNode[]): readonly TreeNode[] {
  if (children[0]?.kind !== 'run') return children;
  return children.toSorted(byName);
}

/** Whatever has descendants or is kept stays in view. Of the rest, what was killed is the first to go. */
function fold(children: readonly TreeNode[], width: number): (TreeNode | TreeNode[])[] {
  const leaves = children.filter((child) => child.children.length === 0 && !child.kept);
  const hidden = leaves
    .sort((a, b) => Number(a.state === 'killed') - Number(b.state === 'killed'))
    .slice(width);
  if (hidden.length < 2) return [...children];
  const isHidden = new Set(hidden);
  return [...children.filter((child) => !isHidden.has(child)), hidden];
}

function describe(node: TreeNode): Omit<Row, 'parent' | 'depth' | 'isLast'> {
  const { kind, name, sizes, timings, state } = node;
  const id = shortId(node.vm ?? node.id);
  const details = (node.details ?? {}) as Record<string, unknown>;
  const facts = [
    ...(sizes ? [`${formatBytes(sizes.ownBytes)} own`, `${formatBytes(sizes.sharedBytes)} shared`] : []),
    ...[details.strategy, details.memory].filter((detail) => typeof detail === 'string'),
    ...Object.entries(timingNames).flatMap(([key, word]) =>
      timings[key] === undefined ? [] : [`${word} ${formatMs(timings[key])}`],
    ),
  ];
  return {
    kind,
    title: plain(name && name !== node.id ? `${shorten(name, maxNameLength)} ${id}` : id),
    state: plain(state),
    facts: facts.map(plain),
    metadata: formatMetadata(node.metadata),
  };
}

function describeFold(nodes: readonly TreeNode[]): Omit<Row, 'parent' | 'depth' | 'isLast'> {
  const counts = new Map<string, number>();
  const ranges = new Map<string, [min: number, max: number]>();
  for (const { state, kind, metadata } of nodes) {
    counts.set(state || kind, (counts.get(state || kind) ?? 0) + 1);
    for (const [key, value] of Object.entries(metadata)) {
      if (typeof value !== 'number') continue;
      const [min, max] = ranges.get(key) ?? [value, value];
      ranges.set(key, [Math.min(min, value), Math.max(max, value)]);
    }
  }
  const spans = [...ranges].map(([key, [min, max]]) => [key, min === max ? min : `${min}..${max}`]);
  return {
    kind: 'fold',
    title: `${nodes.length} more`,
    state: '',
    facts: [...counts].map(([state, count]) => plain(`${count} ${state}`)),
    metadata: formatMetadata(Object.fromEntries(spans)),
  };
}
