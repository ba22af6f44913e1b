// node scripts/join-sources.mjs LIST
// Joins the sources that the list names into one file for each folder, and prints those for binding.gyp.
// Most of a source's compile time goes to the standard headers, which are then read once.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join, relative } from 'node:path';

const list = process.argv[2];
const sources = readFileSync(list, 'utf8').trim().split(/\s+/);
const dir = join('build/joined', dirname(list));
mkdirSync(dir, { recursive: true });

for (const folder of new Set(sources.map(dirname))) {
  const path = join(dir, `${folder.replaceAll('/', '-')}.cpp`);
  const text = sources
    .filter((source) => dirname(source) === folder)
    .map((source) => `#include "${relative('native', source)}"\n`)
    .join('');
  // make would compile a rewritten file again.
  if (!existsSync(path) || readFileSync(path, 'utf8') !== text) writeFileSync(path, text);
  console.log(path);
}
