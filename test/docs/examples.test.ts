// Runs the manual's examples. CONTRIBUTING.md says what stands in for what.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { shared } from '../lifetime.js';
import { pythonTest } from '../python/setup.js';
import { type Block, blocksIn, currentPages, root } from './pages.js';
import { isPrepared, preparedIn } from './prepared.js';
import { runExample } from './run.js';
import { makeStage, stageWithImage, startServer, timeoutMs } from './stage.js';

const server = shared(async () => startServer(await stageWithImage()));

// A simulated guest's files and commands are this machine's.
const reachesOutside = /['"` ]~?\/(?!snapshot\/|vm')[a-z]|\.\.\/|:\/\/|\b(pip|apt|npm|sudo) |network|Network/;

async function check(block: Block): Promise<void> {
  expect(block.code, 'Keep it inside its working directory, or list it in prepared.ts.').not.toMatch(
    reachesOutside,
  );
  const before = block.code.startsWith('client.') ? 'import vmfork; client = vmfork.Client()' : '';
  const { printed } = await runExample(await makeStage(), block, { before, env: server() });
  if (block.output !== undefined) expect(printed.trimEnd()).toBe(block.output.trimEnd());
}

for (const block of blocksIn('js', 'ts', 'python').filter((each) => !isPrepared(each))) {
  const declare = block.language === 'python' ? pythonTest : test;
  declare(`${block.place} runs`, () => check(block), 2 * timeoutMs);
}

test('each example that is left to another file has its test there', () => {
  for (const [file, entries] of Object.entries(preparedIn)) {
    const source = readFileSync(join(root, file), 'utf8');
    for (const name of Object.keys(entries))
      expect(source, file).toMatch(new RegExp(`prepared\\.${name}[,)]`));
  }
});

test('no example escapes under another name for its language', () => {
  const known = ['js', 'ts', 'python', 'sh', 'json', 'dockerfile', 'text', ''];
  expect(
    currentPages.flatMap(({ blocks }) => blocks).filter(({ language }) => !known.includes(language)),
  ).toEqual([]);
});

test('no JavaScript example has `await using`, which Node 20 lacks', () => {
  const withUsing = blocksIn('js').filter(({ code }) => /^\s*(await )?using /m.test(code));
  expect(withUsing.map(({ place }) => place)).toEqual([]);
});
