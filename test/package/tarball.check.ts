import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { checkout, executables, Project, which } from './project.js';
import { expectServing } from './serving.js';

/** CONTRIBUTING.md states it. */
const glibcFloor = [2, 34];

const project = new Project(['node', 'npm', 'npx', 'sh', 'firecracker']);
const prebuilds = join(project.installed, 'prebuilds/linux-x64');
const tool = (name: string) => join(checkout, 'node_modules/.bin', name);
const withFullPath = { env: { PATH: process.env.PATH } };
let tarball: string;

beforeAll(async () => {
  tarball = process.env.VMFORK_TARBALL ?? (await pack());
  await project.install('--ignore-scripts', tarball, '@types/node@20');
});
afterAll(() => project.remove());

async function pack(): Promise<string> {
  const destination = join(project.scratch, 'packed');
  mkdirSync(destination);
  await project.run(['npm', 'pack', '--pack-destination', destination], { ...withFullPath, cwd: checkout });
  return join(destination, readdirSync(destination)[0]);
}

describe('the contents', () => {
  test('are the addon for glibc and every executable that the build makes', () => {
    const built = readdirSync(join(checkout, 'build/Release')).filter((name) => name.startsWith('vmfork-'));
    expect(built).toEqual(expect.arrayContaining(executables));
    expect(readdirSync(prebuilds).sort()).toEqual([...built, 'vmfork.glibc.node'].sort());
    for (const name of built) expect(statSync(join(prebuilds, name)).mode & 0o111, name).toBe(0o111);
  });

  test('leave out tests and what builds leave behind', () => {
    const files = readdirSync(project.installed, { recursive: true, encoding: 'utf8' });
    expect(files.filter((file) => /^(build|test|lib)|\.(tsbuildinfo|stamp|o)$/.test(file))).toEqual([]);
  });

  test(`need only glibc ${glibcFloor.join('.')}, and the executables no library at all`, async () => {
    const headersOf = (name: string) => project.run(['objdump', '-p', join(prebuilds, name)], withFullPath);
    const addon = await headersOf('vmfork.glibc.node');
    for (const [, library] of addon.matchAll(/NEEDED\s+(\S+)/g))
      expect(library).toMatch(/^(libc|libm|libgcc_s|ld-linux.*)\.so/);
    const minors = [...addon.matchAll(/GLIBC_2\.(\d+)/g)].map(([, minor]) => Number(minor));
    expect(minors).not.toEqual([]);
    expect(Math.max(...minors)).toBeLessThanOrEqual(glibcFloor[1]);
    for (const name of readdirSync(prebuilds).filter((name) => name.startsWith('vmfork-'))) {
      expect(await headersOf(name), name).not.toMatch(/NEEDED|INTERP/);
    }
  });

  test('satisfy publint', async () => {
    expect(await project.run([tool('publint'), 'run', tarball, '--strict'])).toContain('All good');
  });

  test('satisfy attw', async () => {
    // attw models a Node that cannot require an ES module. The forks and types below check that case.
    expect(await project.run([tool('attw'), tarball, '--ignore-rules', 'cjs-resolves-to-esm'])).toContain(
      'No problems found',
    );
  });
});

describe('with scripts off and no compiler', () => {
  test('the demo runs', async () => {
    expect(await project.run(['npx', '--no', 'vmfork', 'demo'])).toMatch(/\b16\b/);
  });

  test('the server runs', () => expectServing(project));

  test('the benchmark finds its traces', async () => {
    const words = ['npx', '--no', 'vmfork', 'bench', '--quick', '--simulator', 'rollouts'];
    expect(await project.run(words)).toContain('| vmfork | pytest |');
  });

  test('the install script takes the prebuild', async () => {
    await project.run(['npm', 'run', 'install'], { cwd: project.installed });
    expect(existsSync(join(project.installed, 'build'))).toBe(false);
  });

  const [bun, deno] = [which('bun'), which('deno')];
  const runtimes = [
    { name: 'Node, from an ES module', words: [process.execPath, 'import.mjs'] },
    { name: 'Node, from CommonJS', words: [process.execPath, 'require.cjs'] },
    { name: bun ? 'Bun' : 'Bun (skipped: not on PATH)', words: bun && [bun, 'import.mjs'] },
    { name: deno ? 'Deno' : 'Deno (skipped: not on PATH)', words: deno && [deno, 'run', '-A', 'import.mjs'] },
  ];
  const canFork = process.getuid?.() === 0 && existsSync('/dev/kvm') && which('firecracker') !== undefined;
  const real = canFork ? 'Firecracker' : 'Firecracker (skipped: it needs the binary, KVM and root)';
  for (const { name, words } of runtimes) {
    const fork = async (bench: string) => {
      const env = { DO_NOT_TRACK: '1', DENO_NO_UPDATE_CHECK: '1' };
      expect(await project.run([...(words as string[]), bench], { env })).toBe('forked 4 children live\n');
    };
    test.skipIf(!words)(`${name} forks the simulator`, () => fork('simulator'));
    test.skipIf(!words || !canFork)(`${name} forks ${real}`, () => fork('firecracker'));
  }
});

describe('the declarations', () => {
  test.each([
    { module: 'nodenext', moduleResolution: 'nodenext', files: ['types.mts', 'types.cts'] },
    { module: 'esnext', moduleResolution: 'bundler', files: ['types.mts'] },
  ])('compile for a strict consumer that resolves as $moduleResolution', async ({ files, ...resolution }) => {
    for (const file of files)
      writeFileSync(join(project.dir, file), readFileSync(join(project.dir, 'types.ts')));
    const compilerOptions = {
      ...resolution,
      target: 'es2022',
      lib: ['es2022'],
      types: ['node'],
      strict: true,
      exactOptionalPropertyTypes: true,
      skipLibCheck: false,
      noEmit: true,
    };
    writeFileSync(join(project.dir, 'tsconfig.json'), JSON.stringify({ compilerOptions, files }));
    expect(await project.run([tool('tsc')])).toBe('');
  });
});

describe.each([
  { platform: 'darwin', arch: 'arm64' },
  { platform: 'linux', arch: 'arm64' },
  { platform: 'win32', arch: 'x64' },
])('when Node claims to be on $platform-$arch', ({ platform, arch }) => {
  const node = [process.execPath, '--import', join(project.dir, 'pretend.mjs')];
  const env = { PRETEND: `${platform}-${arch}` };

  test('installing succeeds and says what is supported', async () => {
    const output = await project.run([...node, 'scripts/install.mjs'], { cwd: project.installed, env });
    expect(output).toContain(`Linux on x86-64, and this is ${platform} on ${arch}`);
  });

  test('importing works, and the first use says what is supported', async () => {
    const errors = JSON.parse(await project.run([...node, 'first-use.mjs'], { env }));
    const expected = { code: 'UNSUPPORTED_PLATFORM', message: expect.stringContaining('Linux on x86-64') };
    expect(errors).toEqual([expected, expected]);
  });
});
