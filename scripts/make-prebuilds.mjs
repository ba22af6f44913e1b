// Fills prebuilds/ with the addon and every executable, for `npm pack`.
import { cpSync, readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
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

if (!isSupportedPlatform) fail(`the package is made where it runs. ${unsupportedPlatform}`);
process.chdir(root);

// prebuildify empties build/ and takes the addon out of it, so it gets a copy of the sources.
const stage = 'build-prebuilds';
const output = 'prebuilds/linux-x64';
for (const dir of [stage, 'prebuilds']) rmSync(dir, { recursive: true, force: true });
for (const source of ['package.json', 'binding.gyp', 'native', 'scripts/join-sources.mjs']) {
  cpSync(source, join(stage, source), { recursive: true });
}

say('compiling the prebuilds');
const options = ['--napi', '--strip', '--tag-libc', `--target=${process.versions.node}`];
// With its own C++ library the addon asks less of the host, and cannot meet a mismatched one in it.
// That library's unused parts, and a static libgcc, would raise the glibc floor. Node needs libgcc_s anyway.
const env = { ...gypEnvironment(), LDFLAGS: '-static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections' };
run(['prebuildify', ...options, `--cwd=${stage}`, '--out=.'], compilerRemedy, env);

const built = join(stage, 'build/Release');
for (const name of readdirSync(built).filter((name) => name.startsWith('vmfork-'))) {
  run(['strip', '-o', join(output, name), join(built, name)], 'Install binutils.');
}
rmSync(stage, { recursive: true });
