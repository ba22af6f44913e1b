// Checks examples against the built declarations, and against the types of the Python packages.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ts from 'typescript';
import { expect, test } from 'vitest';
import { pythonTest } from '../python/setup.js';
import { type Block, blocksIn, root } from './pages.js';
import { isPrepared } from './prepared.js';
import { toModule } from './programs.js';
import { makeStage, timeoutMs } from './stage.js';

// Not strict, since most examples are JavaScript, without the types of their parameters.
const options: ts.CompilerOptions = {
  target: ts.ScriptTarget.ES2022,
  module: ts.ModuleKind.NodeNext,
  lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
  types: ['node'],
  typeRoots: [join(root, 'node_modules/@types')],
  rootDirs: [join(root, 'test/docs'), join(root, 'examples/support')],
  strict: false,
  allowJs: true,
  skipLibCheck: true,
  noEmit: true,
};

function typeErrors(blocks: Block[]): string[] {
  const files = new Map(blocks.map((block, index) => [join(root, `test/docs/example-${index}.ts`), block]));
  const host = ts.createCompilerHost(options);
  host.readFile = (path) =>
    files.has(path) ? toModule(files.get(path), './stage/prelude.js') : ts.sys.readFile(path);
  const program = ts.createProgram([...files.keys()], options, host);
  return [...files].flatMap(([path, { page, line }]) => {
    const file = program.getSourceFile(path);
    return [...program.getSyntacticDiagnostics(file), ...program.getSemanticDiagnostics(file)].map(
      ({ start, messageText }) =>
        `${page}:${line + file.getLineAndCharacterOfPosition(start).line}: ${ts.flattenDiagnosticMessageText(messageText, ' ')}`,
    );
  });
}

test(
  'every example in JavaScript or TypeScript fits the API, and a planted one does not',
  () => {
    const code = 'await vm.fork({ copies: 2 });\nawait box.commands.execute("ls");\nhost.shutDown();\n';
    const planted = { page: 'planted', line: 0, place: 'planted:0', language: 'js', code };
    expect(typeErrors([...blocksIn('js', 'ts'), planted])).toEqual([
      expect.stringMatching(/^planted:1: .*'copies'/),
      expect.stringMatching(/^planted:2: .*'execute'/),
      expect.stringMatching(/^planted:3: .*'shutDown'/),
    ]);
  },
  timeoutMs,
);

const title = "the Python examples that are often skipped fit their packages' types";

async function checkPython(): Promise<void> {
  const { home, run } = await makeStage();
  const files = blocksIn('python')
    .filter(isPrepared)
    .map(({ place, line, code }) => {
      const file = `${place.replace(/\W/g, '_')}.py`;
      writeFileSync(join(home, file), '\n'.repeat(line) + code);
      return file;
    });
  // Reading Ray would take minutes.
  writeFileSync(
    join(home, 'mypy.ini'),
    '[mypy]\ncheck_untyped_defs = True\n[mypy-ray]\nfollow_imports = skip\nignore_missing_imports = True\n',
  );
  await run('sh', ['-c', '"$@" >&2', 'sh', process.env.VMFORK_TEST_PYTHON, '-m', 'mypy', ...files]);
}

if (process.env.VMFORK_TEST_THOROUGH) pythonTest(title, checkPython, 2 * timeoutMs);
else
  test.skip(
    `${title} (skipped: mypy is slow, so it needs VMFORK_TEST_THOROUGH=1, as in CI's step "examples")`,
  );
