// npm's install script. It compiles the native code unless a prebuild loads, or no VM could run here.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import {
  compilerRemedy,
  gypEnvironment,
  isSupportedPlatform,
  root,
  run,
  say,
  unsupportedPlatform,
} from './commands.mjs';

const buildScript = join(root, 'scripts/build.mjs');
const isCheckout = existsSync(buildScript);

if (!isSupportedPlatform) {
  say(`${unsupportedPlatform} Only importing it will work here.`);
} else if (!isCheckout) {
  // A warning that only some newer compiler gives must not stop an install.
  const env = { ...gypEnvironment(), CXXFLAGS: `${process.env.CXXFLAGS ?? ''} -Wno-error` };
  run(['node-gyp-build'], compilerRemedy, env);
} else if (!process.env._PACOTE_NO_PREPARE_) {
  // That variable marks the throwaway clone of a git install. npm compiles again where it unpacks it.
  run([process.execPath, buildScript, 'native'], 'See the errors above.');
}
