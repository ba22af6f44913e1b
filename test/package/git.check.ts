import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, expect, test } from 'vitest';
import { checkout, executables, Project } from './project.js';
import { expectServing } from './serving.js';

const project = new Project();
afterAll(() => project.remove());

test('the last commit installs from a git URL, compiling, and forks and serves', async () => {
  const commit = (await project.run(['git', 'rev-parse', 'HEAD'], { cwd: checkout })).trim();
  await project.install(`git+file://${checkout.replace(/\/$/, '')}#${commit}`);

  expect(existsSync(join(project.installed, 'prebuilds'))).toBe(false);
  const built = readdirSync(join(project.installed, 'build/Release'));
  expect(built).toEqual(expect.arrayContaining([...executables, 'vmfork.node']));
  expect(await project.run(['node', 'import.mjs', 'simulator'])).toBe('forked 4 children live\n');
  expect(await project.run(['npx', '--no', 'vmfork', 'demo'])).toMatch(/\b16\b/);
  await expectServing(project);
});
