// A real task in a small sandbox with default settings: it installs packages, outgrows its memory, and branches.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import type { Sandbox } from 'vmfork/sandbox';
import { fixtures, guestTimeoutMs } from './fixtures.js';
import { create, debian, openHost, privateMiB } from './sandboxes.js';

const installed = '/usr/local/lib/python3*/dist-packages/toolz';
const timeoutMs = 10 * guestTimeoutMs;

async function run(box: Sandbox, script: string): Promise<string> {
  return (await box.commands.run(['sh', '-ec', script], { timeoutMs })).stdout.trimEnd();
}

/** Adds a function to the package, and a test of it that holds in no sibling. */
function change(index: number): string {
  return `cd ${installed}
    printf '\\ndef branch():\\n    return ${index}\\n' >>recipes.py
    printf '\\ndef test_branch_${index}():\\n    from toolz.recipes import branch\\n    assert branch() == ${index}\\n' \\
      >>tests/test_recipes.py
    echo ${index} | dd of=/tmp/large bs=1M seek=${512 + index} conv=notrunc status=none
    sync`;
}

/** Of two children with default options, and of one with private pages. Each is read as its run ends. */
async function privateMiBAfterPytest(parent: Sandbox): Promise<Record<'shared' | 'lazy', number[]>> {
  const pytest = `cd /tmp; python3 -m pytest -q --assert=plain ${installed}/tests/test_recipes.py`;
  const measure = async (options: object): Promise<number[]> => {
    await using fork = await parent.fork(options);
    const sizes = [];
    for (const child of fork.children) {
      expect(await run(child, pytest)).toMatch(/\d+ passed/);
      sizes.push(Math.round(await privateMiB(child)));
    }
    return sizes;
  };
  return { shared: await measure({ count: 2 }), lazy: await measure({ memory: 'lazy' }) };
}

test('a sandbox of 256 MiB installs a package, writes 1 GiB, and forks children that pass its tests on their own changes', {
  timeout: 3 * timeoutMs,
  tags: ['long'],
}, async ({ annotate, skip }) => {
  const { wheels = skip('pip is not installed, so no wheels were fetched') } = fixtures();
  await using host = await openHost();
  const parent = await create(host, await debian(host));
  const files = readdirSync(wheels).map((name) => ({
    path: `/tmp/wheels/${name}`,
    data: readFileSync(join(wheels, name)),
  }));
  await parent.files.write(files);
  const install = 'install --no-index --find-links . --no-compile --break-system-packages toolz pytest';
  expect(await run(parent, `cd /tmp/wheels; python3 "$(echo pip-*.whl)/pip" ${install}`)).toMatch(
    /Successfully installed .*pytest-.*toolz-/,
  );
  const sizes = await privateMiBAfterPytest(parent);
  await annotate(`Private MiB of each child after a small pytest run: ${JSON.stringify(sizes)}`);
  expect(Math.max(...sizes.shared)).toBeLessThan(sizes.lazy[0]);

  const write =
    'chunk = b"data" * 2**18\nwith open("/tmp/large", "wb") as f:\n  for _ in range(1024): f.write(chunk)';
  await parent.commands.run(['python3', '-ISc', write], { timeoutMs });

  await using fork = await parent.fork({ count: 2 });
  expect(fork.disks).toMatchObject([{ mode: 'served', copiedBytes: 0 }]);
  for (const [index, child] of fork.children.entries()) await run(child, change(index));
  // The first byte of MiB 0, 512, 513 and 1023, from the disk itself.
  const sample = `stat -c %s /tmp/large
      for at in 0 512 513 1023; do dd if=/tmp/large bs=4k skip=$((at * 256)) count=1 iflag=direct status=none | head -c 1; done`;
  for (const [index, child] of fork.children.entries()) {
    const output = await run(child, `cd /tmp; python3 -m pytest -v --assert=plain ${installed}/tests`);
    expect(output.match(/test_branch_\d \w+/g)).toEqual([`test_branch_${index} PASSED`]);
    expect(Number(/(\d+) passed/.exec(output)?.[1])).toBeGreaterThan(150);
    expect(await run(child, sample)).toBe(`${2 ** 30}\n${['d0dd', 'dd1d'][index]}`);
  }
  expect(await run(parent, sample)).toBe(`${2 ** 30}\ndddd`);
  expect(await run(parent, `grep -c "def branch" ${installed}/recipes.py || :`)).toBe('0');
});
