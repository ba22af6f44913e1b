// node scripts/build.mjs [dependencies] [native] [typescript]
// Brings a checkout up to date. Each step is skipped when current.
import { createHash } from 'node:crypto';
import { existsSync, lstatSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import {
  compilerRemedy,
  fail,
  gypEnvironment,
  isSupportedPlatform,
  root,
  run,
  say,
  unsupportedPlatform,
} from './commands.mjs';

const steps = { dependencies: installDependencies, native: buildNativeCode, typescript: compileTypeScript };

process.chdir(root);
const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(steps);
for (const name of chosen) {
  if (!Object.hasOwn(steps, name)) fail(`the steps are ${Object.keys(steps).join(', ')}, but got ${name}.`);
  steps[name]();
}

function installDependencies() {
  const outdated = findOutdatedDependency();
  if (!outdated) return;
  // npm ci begins by emptying node_modules, which would strip the checkout that the link leads to.
  if (lstatSync('node_modules', { throwIfNoEntry: false })?.isSymbolicLink()) {
    fail(
      `${outdated} does not match package-lock.json, and node_modules is a symbolic link. Run "npm ci" in the checkout that owns it, or remove the link.`,
    );
  }
  say('installing dependencies');
  // Under "npm pack --dry-run" that option is inherited.
  const options = ['--ignore-scripts', '--include=dev', '--no-dry-run', '--no-audit', '--no-fund'];
  run(['npm', 'ci', ...options], 'Check that the npm registry is reachable.');
}

/** @returns {string | undefined} */
function findOutdatedDependency() {
  // npm writes this last, so it is missing after an install that was cut short.
  if (!existsSync('node_modules/.package-lock.json')) return 'node_modules';
  const { packages } = readJson('package-lock.json');
  return Object.keys(packages).find((path) => {
    if (path === '') return false;
    const manifest = join(path, 'package.json');
    if (!existsSync(manifest)) return !packages[path].optional && !packages[path].devOptional;
    return readJson(manifest).version !== packages[path].version;
  });
}

function buildNativeCode() {
  if (!isSupportedPlatform) fail(unsupportedPlatform);
  const inputs = [
    'binding.gyp',
    'scripts/join-sources.mjs',
    'node_modules/node-addon-api/package.json',
    ...filesUnder('native'),
  ];
  const listOutputs = () => filesUnder('build/Release', false);
  unlessCurrent('build/.stamp', inputs, listOutputs, () => {
    say('compiling the native code');
    // Linking again also covers what make does not track: linker scripts, and targets that are gone.
    for (const output of listOutputs()) rmSync(output);
    run(['node-gyp', 'configure', 'build'], compilerRemedy, gypEnvironment());
  });
}

function compileTypeScript() {
  // The benchmarks import the compiled library, so they come second.
  const projects = [
    { config: 'tsconfig.json', from: 'lib', to: 'dist' },
    { config: 'bench/tsconfig.json', from: 'bench', to: 'dist/bench' },
  ];
  const sourcesOf = ({ from }) => filesUnder(from).filter((path) => /(?<!\.d)\.ts$/.test(path));
  const inputs = [
    'package.json',
    'package-lock.json',
    ...projects.flatMap((project) => [project.config, ...filesUnder(project.from)]),
  ];
  const listOutputs = () => filesUnder('dist').filter((path) => /\.(js|d\.ts)$/.test(path));

  unlessCurrent('dist/.stamp', inputs, listOutputs, () => {
    // tsc neither removes the output of a deleted source nor notices a deleted output.
    const stems = new Set(
      projects.flatMap((project) =>
        sourcesOf(project).map((path) => join(project.to, relative(project.from, path)).slice(0, -3)),
      ),
    );
    for (const path of listOutputs()) if (!stems.has(path.replace(/\.(js|d\.ts)$/, ''))) rmSync(path);
    if (![...stems].every((stem) => existsSync(`${stem}.js`))) {
      for (const path of filesUnder('dist')) if (path.endsWith('.tsbuildinfo')) rmSync(path);
    }
    for (const { config } of projects) {
      run([process.execPath, 'node_modules/typescript/bin/tsc', '-p', config], 'Fix the errors above.');
    }
  });
}

/**
 * Builds unless the inputs and outputs hold the same bytes as after the last build that succeeded.
 * @param {string} stamp
 * @param {string[]} inputs
 * @param {() => string[]} listOutputs
 * @param {() => void} build
 */
function unlessCurrent(stamp, inputs, listOutputs, build) {
  const before = digest(inputs);
  const describe = () => `${before} ${digest(listOutputs())}\n`;
  if (existsSync(stamp) && readFileSync(stamp, 'utf8') === describe()) return;
  rmSync(stamp, { force: true });
  build();
  writeFileSync(stamp, describe());
}

/**
 * @param {string[]} paths
 * @returns {string}
 */
function digest(paths) {
  const hash = createHash('sha256');
  for (const path of paths) {
    const bytes = existsSync(path) ? readFileSync(path) : Buffer.alloc(0);
    hash.update(`${path}\0${bytes.length}\0`).update(bytes);
  }
  return hash.digest('hex');
}

/**
 * @param {string} dir
 * @returns {string[]} sorted; none if the directory is missing
 */
function filesUnder(dir, recursive = true) {
  if (!existsSync(dir)) return [];
  const paths = readdirSync(dir, { recursive }).map((name) => join(dir, name));
  return paths.filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile()).sort();
}

/** @param {string} path */
function readJson(path) {
  return JSON.parse(readFileSync(path, 'utf8'));
}
