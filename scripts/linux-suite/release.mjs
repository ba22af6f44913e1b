// An earlier release, built from this repository's history, so that tests can have it store things.
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { unless } from '#lib/base/errors.js';
import { packageRoot } from '#lib/base/programs.js';
import { runTool } from '#lib/base/run-tool.js';
import { cached } from './cache.mjs';
import { cachedBootFiles } from './guest-files.mjs';

const commit = '8f0047ad68fea844bd25615323899a4bf0555e62';
const git = { program: 'git', debianPackage: 'git' };
const npm = { program: 'npm', debianPackage: 'npm' };
const tar = { program: 'tar', debianPackage: 'tar' };

/**
 * @param {import('../../test/linux/fixtures.js').Fixtures} fixtures
 * @param {AbortSignal} signal
 * @returns {Promise<import('../../test/linux/fixtures.js').Release | string>} or why there is none
 */
export async function prepareRelease({ kernelPackage, rootTar }, signal) {
  const found = await runTool(git, ['cat-file', '-t', commit], { cwd: packageRoot, signal }).catch(
    unless('TOOL_FAILED', 'TOOL_MISSING'),
  );
  if (!found)
    return `git does not find commit ${commit.slice(0, 7)} here. Use a clone with its full history.`;
  const dir = await build(signal);
  return { dir, debian: await buildGuest(dir, kernelPackage, rootTar, signal) };
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<string>}
 */
function build(signal) {
  const entry = {
    name: 'release',
    inputs: [commit],
    activity: `building commit ${commit.slice(0, 7)}`,
    signal,
  };
  return cached(entry, async (cwd) => {
    const archive = join(cwd, 'source.tar');
    await runTool(git, ['archive', '--output', archive, commit], { cwd: packageRoot, signal });
    await runTool(tar, ['-xf', archive], { cwd, signal });
    await rm(archive);
    await runTool(npm, ['run', 'build'], { cwd, signal, ownProcessGroup: true });
  });
}

/**
 * The release's own builder packs the release's own agent.
 * @param {string} release
 * @param {string} kernel
 * @param {string} from
 * @param {AbortSignal} signal
 * @returns {Promise<import('#lib/images/index.js').BootFiles>}
 */
async function buildGuest(release, kernel, from, signal) {
  const { prepareBootFiles } = await import(pathToFileURL(join(release, 'dist/sandbox/index.js')).href);
  const agent = join(release, 'build/Release/vmfork-agent');
  const entry = {
    name: 'release-guest',
    inputs: [commit],
    activity: "building that commit's Debian guest",
    signal,
  };
  return cachedBootFiles(entry, { from, kernel, agent }, prepareBootFiles);
}
