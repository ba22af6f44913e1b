// Runs the manual's examples. CONTRIBUTING.md says what stands in for what.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { shared } from '../lifetime.js';
import { pythonTest } from '../python/setup.js';
import { notRun, whyNotRun } from './not-run.js';
import { type Block, blocksIn, currentPages } from './pages.js';
import { toJavaScript, toModule } from './programs.js';
import { makeStage, stageFile, startServer, timeoutMs, withGuests } from './stage.js';

const server = shared(startServer);
const examples = blocksIn('js', 'ts', 'python');

// A simulated guest's files and commands are this machine's.
const reachesOutside = /['"` ]~?\/(?!snapshot\/|vm')[a-z]|\.\.\/|:\/\/|\b(pip|apt|npm|sudo) |network|Network/;

async function runExample(block: Block): Promise<void> {
  expect(block.code, 'Keep it inside its working directory, or list it in not-run.ts.').not.toMatch(
    reachesOutside,
  );
  const { home, run } = await makeStage();
  let printed: string;
  if (block.language === 'python') {
    const prelude = block.code.startsWith('client.') ? 'import vmfork; client = vmfork.Client()' : '';
    writeFileSync(join(home, 'example.py'), `${prelude}\n${block.code}`);
    printed = await run(process.env.VMFORK_TEST_PYTHON, ['example.py'], server());
  } else {
    const source = toModule(block, stageFile('prelude.js')).replaceAll(
      "'vmfork/sandbox'",
      `'${stageFile('sandbox.js')}'`,
    );
    writeFileSync(join(home, 'example.mjs'), block.language === 'ts' ? toJavaScript(source) : source);
    printed = await run(process.execPath, [...withGuests, 'example.mjs'], server());
  }
  if (block.output !== undefined) expect(printed.trimEnd()).toBe(block.output.trimEnd());
}

for (const block of examples.filter((each) => !whyNotRun(each))) {
  const declare = block.language === 'python' ? pythonTest : test;
  declare(`${block.place} runs`, () => runExample(block), 2 * timeoutMs);
}

test('each exception stands for exactly one example', () => {
  const matches = ([page, text]) =>
    examples.filter((block) => block.page === page && block.code.includes(text));
  expect(notRun.filter((entry) => matches(entry).length !== 1)).toEqual([]);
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
