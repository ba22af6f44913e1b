// Makes a whole module of a block of JavaScript or TypeScript.
import ts from 'typescript';
import type { Block } from './pages.js';
import * as prelude from './stage/prelude.js';

const importable = {
  vmfork: ['Host'],
  'vmfork/memory': ['MemoryImage'],
  'vmfork/sandbox': ['Sandbox', 'buildImage', 'prepareBootFiles'],
  'vmfork/testing': ['checksumOf', 'fillPattern', 'touchPattern'],
  'node:assert': ['strict as assert'],
};

/** A reader copies these as they are, so they get nothing from the prelude. */
const mustBeWhole = (page: string) => page.endsWith('README.md') || page.startsWith('docs/guides/');

/** What it adds takes up the first line, so that line n of the module is n - 1 below the fence. */
export function toModule({ page, code }: Block, preludePath: string): string {
  const free = mustBeWhole(page) ? new Set() : freeNames(code);
  const imports = Object.entries(importable).flatMap(([from, names]) =>
    names
      .filter((name) => free.has(name.split(' ').at(-1)))
      .map((name) => `import { ${name} } from '${from}';`),
  );
  const values = Object.keys(prelude.values)
    .filter((name) => free.has(name))
    .map((name) => `const ${name} = await prelude.values.${name}();`);
  const inputs = Object.keys(prelude.inputs)
    .filter((text) => code.includes(text) && (text.endsWith('.mem') || free.has('host')))
    .map((text) => `await prelude.inputs['${text}']();`);
  const head = [`import * as prelude from '${preludePath}';`, ...imports, ...values, ...inputs];
  return `${head.join(' ')}\n${code}await prelude.close();\n`;
}

function freeNames(code: string): Set<string> {
  const [used, declared] = [new Set<string>(), new Set<string>()];
  const visit = (node: ts.Node): void => {
    if (ts.isIdentifier(node)) {
      const { parent } = node;
      if (ts.isShorthandPropertyAssignment(parent) || (parent as ts.NamedDeclaration).name !== node)
        used.add(node.text);
      else if (!ts.isPropertyAccessExpression(parent) && !ts.isObjectLiteralElement(parent))
        declared.add(node.text);
    }
    ts.forEachChild(node, visit);
  };
  visit(ts.createSourceFile('example.ts', code, ts.ScriptTarget.Latest, true));
  return new Set([...used].filter((name) => !declared.has(name)));
}

/** For Node 20, which has neither types nor `await using`. */
export function toJavaScript(source: string): string {
  const compilerOptions = { target: ts.ScriptTarget.ES2022, module: ts.ModuleKind.ESNext };
  return ts.transpileModule(source, { compilerOptions }).outputText;
}
