// node scripts/clang-tidy.mjs [directory...]
// clang-tidy spends most of its time in the standard headers, so it gets each directory as one unit.
import { execFile } from 'node:child_process';
import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { dirname, join, relative, resolve } from 'node:path';
import { fail, root, run } from './commands.mjs';

/** @typedef {{ directory: string, command: string, file: string }} Compilation */

const chosen = process.argv.slice(2).map((path) => relative(root, resolve(path)));
const workDir = join(root, 'build-cmake/tidy', String(process.pid));
let unitCount = 0;

const cmakeJs = 'node_modules/.bin/cmake-js';
run([cmakeJs, 'configure', '-O', 'build-cmake', '--log-level', 'error'], 'Install CMake.');
const queue = groupSources(JSON.parse(readFileSync(join(root, 'build-cmake/compile_commands.json'), 'utf8')));
if (queue.length === 0) fail(`CMake compiles no C++ directly in ${chosen.join(', ')}.`);

const failed = new Set();
await Promise.all(
  Array.from({ length: availableParallelism() }, async () => {
    while (queue.length > 0) await check(queue.shift());
  }),
);
rmSync(workDir, { recursive: true });
if (failed.size > 0) fail(`clang-tidy failed in ${[...failed].join(', ')}.`);

/**
 * @param {Compilation[]} compilations
 * @returns {Compilation[][]} each source once, by directory and target, the largest group first
 */
function groupSources(compilations) {
  const groups = new Map();
  const seen = new Set();
  for (const compilation of compilations) {
    const { file, command } = compilation;
    const dir = relative(root, dirname(file));
    if (!file.endsWith('.cpp') || seen.has(file) || (chosen.length > 0 && !chosen.includes(dir))) continue;
    seen.add(file);
    const key = `${dir} ${command.match(/CMakeFiles\/([^/]+)\.dir/)[1]}`;
    groups.set(key, [...(groups.get(key) ?? []), compilation]);
  }
  return [...groups.values()].sort((a, b) => b.length - a.length);
}

/** @param {Compilation[]} group */
async function check(group) {
  const started = performance.now();
  const dir = relative(root, dirname(group[0].file));
  const { passed, output } = await tidy(group, dir);
  // Files that compile apart can clash in one unit, by giving one name to private things.
  if (group.length > 1 && output.includes('[clang-diagnostic-error]')) {
    console.log(
      `${dir}: splitting the unit, for ${output.match(/error: (.*) \[clang-diagnostic-error]/)?.[1]}`,
    );
    const half = Math.ceil(group.length / 2);
    queue.push(group.slice(0, half), group.slice(half));
    return;
  }
  if (!passed) failed.add(dir);
  process.stdout.write(output.replace(/^\d+ warnings? generated\.\n/gm, ''));
  console.log(`${dir}: ${group.length} checked in ${Math.round((performance.now() - started) / 1000)} s`);
}

/**
 * @param {Compilation[]} group
 * @param {string} dir
 * @returns {Promise<{ passed: boolean, output: string }>}
 */
function tidy(group, dir) {
  const unitDir = join(workDir, String(unitCount++));
  // Only under this name does the analyzer look into the sources that a file includes.
  const unit = join(unitDir, 'UnifiedSource.cpp');
  const [{ directory, command, file }] = group;
  mkdirSync(unitDir, { recursive: true });
  writeFileSync(unit, group.map((source) => `#include "${source.file}"  // NOLINT\n`).join(''));
  const compilation = { directory, command: command.replace(file, () => unit), file: unit };
  writeFileSync(join(unitDir, 'compile_commands.json'), JSON.stringify([compilation]));

  // The flags are written for g++, whose warnings the builds have checked.
  const args = ['--quiet', '-p', unitDir, '--extra-arg=-w', unit];
  // A function whose paths multiply uses up any budget, and the default one is several seconds.
  args.push(
    ...['-Xclang', '-analyzer-config', '-Xclang', 'max-nodes=40000'].map((arg) => `--extra-arg=${arg}`),
  );
  // The analyzer spends minutes on the branches in GoogleTest's macros, and the sanitizers run all of that code.
  if (dir.startsWith('test/')) args.push('--checks=-clang-analyzer-*');
  return new Promise((done) => {
    execFile('clang-tidy', args, { maxBuffer: 2 ** 26 }, (error, stdout, stderr) => {
      if (error?.code === 'ENOENT') fail('clang-tidy is not on PATH (Debian: apt install clang-tidy).');
      done({ passed: !error, output: stdout + stderr });
    });
  });
}
