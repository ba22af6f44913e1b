// Brings a checkout up to date: dependencies, native code, then TypeScript. Each step is skipped when current.
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));

const modifiedAt = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
const isStale = (output, inputs) => inputs.some((input) => modifiedAt(input) > modifiedAt(output));

function run(remedy, command, ...args) {
  const { status } = spawnSync(command, args, { stdio: ['ignore', 2, 2] });
  if (status === 0) return;
  console.error(`vmfork: "${[command, ...args].join(' ')}" failed. ${remedy}`);
  process.exit(1);
}

function installDependencies() {
  if (!isStale('node_modules/.package-lock.json', ['package-lock.json'])) return;
  console.error('vmfork: installing dependencies');
  run('Check that the npm registry is reachable.', 'npm', 'ci', '--ignore-scripts', '--include=dev');
}

function buildNativeCode() {
  const stamp = 'build/.built';
  const sources = readdirSync('native', { recursive: true }).map((name) => join('native', name));
  if (!isStale(stamp, ['binding.gyp', ...sources])) return;
  console.error('vmfork: compiling the native code');
  // Node's own headers save a download when they are installed beside it.
  const prefix = dirname(dirname(process.execPath));
  const headers = existsSync(join(prefix, 'include/node/node_api.h')) ? [`--nodedir=${prefix}`] : [];
  const remedy = 'It needs python3, make and g++ 12 or newer (Debian: apt install build-essential python3).';
  process.env.MAKEFLAGS = '--silent';
  run(remedy, 'node-gyp', 'configure', 'build', '--jobs=max', '--loglevel=error', ...headers);
  writeFileSync(stamp, '');
}

installDependencies();
buildNativeCode();
run('Fix the errors above.', process.execPath, 'node_modules/typescript/bin/tsc');
