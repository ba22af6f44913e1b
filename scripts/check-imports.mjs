// Checks that imports point one way, between folders and between files, in TypeScript and in C++.
// docs/architecture.md draws the layers.
import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fail, root } from './commands.mjs';

// Lowest first. A part may use itself, and the parts of the layers before its own.
const trees = [
  {
    dir: 'lib',
    layers: [
      ['base'],
      ['memory', 'network', 'images', 'remote', 'testing'],
      ['store', 'firecracker'],
      ['disks'],
      ['vm'],
      ['host'],
      ['index.ts'],
      ['sandbox'],
      ['daemon'],
      ['fleet'],
      ['e2b'],
      ['cli'],
    ],
    pattern: /(?:from|import)\s*\(?'(\.[^']+)'/g,
    resolve: (file, target) => join(dirname(file), target).replace(/\.js$/, '.ts'),
  },
  {
    dir: 'native',
    layers: [
      ['os', 'json'],
      ['pages', 'agent', 'launcher'],
      ['uffd', 'disks', 'testing'],
      ['firecracker'],
      ['binding'],
    ],
    pattern: /^#include "([^"]+\/[^"]+)"/gm,
    resolve: (_file, target) => target,
  },
];

/** Declares what the launcher tells whoever spawned it, so both ends include it. */
const sharedHeader = 'launcher/report.hpp';

/**
 * @param {string} path relative to its tree
 * @returns {string}
 */
function partOf(path) {
  return path.split('/')[0];
}

/**
 * Imports of types count too, since they tie the files together as much.
 * @param {Map<string, string[]>} imports
 * @returns {string[][]} at least one circle through each tangle of files
 */
function findCircles(imports) {
  const circles = [];
  const cleared = new Set();
  const visit = (file, path) => {
    if (path.includes(file)) circles.push([...path.slice(path.indexOf(file)), file]);
    else if (!cleared.has(file)) {
      for (const target of imports.get(file) ?? []) visit(target, [...path, file]);
      cleared.add(file);
    }
  };
  for (const file of imports.keys()) visit(file, []);
  return circles;
}

const [checkout = root] = process.argv.slice(2);
const problems = [];
for (const { dir, layers, pattern, resolve } of trees) {
  const heightOf = (part) => layers.findIndex((layer) => layer.includes(part));
  const files = readdirSync(join(checkout, dir), { recursive: true }).filter((file) =>
    /\.(ts|[ch]pp)$/.test(file),
  );
  const imports = new Map();
  for (const file of files) {
    const part = partOf(file);
    if (heightOf(part) < 0) problems.push(`${dir}/${file} is in no layer`);
    const source = readFileSync(join(checkout, dir, file), 'utf8');
    const targets = new Set(Array.from(source.matchAll(pattern), ([, target]) => resolve(file, target)));
    imports.set(file, [...targets]);
    for (const target of targets) {
      const isAllowed = target === sharedHeader || partOf(target) === part;
      if (!isAllowed && heightOf(partOf(target)) >= heightOf(part)) {
        problems.push(`${dir}/${file} uses ${target}`);
      }
    }
    if (part !== 'binding' && /^#include [<"](napi|node_api)\.h/m.test(source)) {
      problems.push(`${dir}/${file} uses Node-API`);
    }
  }
  for (const circle of findCircles(imports)) problems.push(`${dir} has a circle: ${circle.join(' → ')}`);
}
if (problems.length > 0) fail(`these go against the layers in docs/architecture.md:\n${problems.join('\n')}`);
