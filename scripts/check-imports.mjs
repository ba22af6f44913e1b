// Checks that imports point one way, in TypeScript and in C++. CONTRIBUTING.md draws the layers.
import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fail, root } from './commands.mjs';

// Lowest first. A part may use itself, and the parts of the layers before its own.
const trees = [
  {
    dir: 'lib',
    layers: [
      ['leaves'],
      ['memory', 'testing'],
      ['store', 'firecracker'],
      ['vm'],
      ['host'],
      ['sandbox'],
      ['cli'],
    ],
    pattern: /(?:from|import)\s*\(?'(\.[^']+)'/g,
    resolve: (file, target) => join(dirname(file), target),
  },
  {
    dir: 'native',
    layers: [['os', 'json', 'probe'], ['pages', 'agent', 'launcher'], ['uffd', 'simulator'], ['binding']],
    pattern: /^#include "([^"]+\/[^"]+)"/gm,
    resolve: (_file, target) => target,
  },
];

/** The files directly in lib/ that are not leaves. */
const hostFiles = ['host', 'check-host', 'index'];

/** Declares what the launcher tells whoever spawned it, so both ends include it. */
const sharedHeader = 'launcher/report.hpp';

/**
 * @param {string} path relative to its tree
 * @returns {string}
 */
function partOf(path) {
  const [first, ...rest] = path.split('/');
  if (rest.length > 0) return first;
  return hostFiles.includes(first.replace(/\.[jt]s$/, '')) ? 'host' : 'leaves';
}

const problems = [];
for (const { dir, layers, pattern, resolve } of trees) {
  const heightOf = (part) => layers.findIndex((layer) => layer.includes(part));
  const files = readdirSync(join(root, dir), { recursive: true }).filter((file) =>
    /\.(ts|[ch]pp)$/.test(file),
  );
  for (const file of files) {
    const part = partOf(file);
    if (heightOf(part) < 0) problems.push(`${dir}/${file} is in no layer`);
    const source = readFileSync(join(root, dir, file), 'utf8');
    for (const [, target] of source.matchAll(pattern)) {
      if (target === sharedHeader) continue;
      const used = partOf(resolve(file, target));
      if (used !== part && heightOf(used) >= heightOf(part)) problems.push(`${dir}/${file} uses ${target}`);
    }
    if (part !== 'binding' && /^#include [<"](napi|node_api)\.h/m.test(source)) {
      problems.push(`${dir}/${file} uses Node-API`);
    }
  }
}
if (problems.length > 0) fail(`these go against the layers in CONTRIBUTING.md:\n${problems.join('\n')}`);
