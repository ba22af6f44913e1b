import { readdirSync, readFileSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { VmforkError } from 'vmfork/memory';
import { toVmforkError } from '#lib/base/errors.js';

const read = (path: string) => readFileSync(new URL(`../${path}`, import.meta.url), 'utf8');
const captures = (text: string, pattern: RegExp) => [...text.matchAll(pattern)].map((match) => match[1]);

function sourcesIn(dir: string): string {
  const names = readdirSync(new URL(`../${dir}`, import.meta.url), { recursive: true }) as string[];
  return names
    .filter((name) => /\.(ts|cpp|hpp)$/.test(name))
    .map((name) => read(`${dir}/${name}`))
    .join('\n');
}

const union = /type VmforkErrorCode =[^;]+;/.exec(read('lib/base/errors.ts'))?.[0] ?? '';
const codes = captures(union, /'(\w+)'/g);
const library = sourcesIn('lib').replace(union, '');
const addonCodes = captures(
  ['os', 'pages', 'uffd', 'disks', 'firecracker', 'binding']
    .map((dir) => sourcesIn(`native/${dir}`))
    .join('\n'),
  /\b(?:Error\(|onAbandoned\(\{|fail\(\{)\s*"([A-Z_]+)"/g,
);
const sections = read('docs/errors.md')
  .split(/^### /m)
  .slice(1)
  .map((text) => ({ code: /^`(\w+)`/.exec(text)?.[1], text }));

describe('docs/errors.md', () => {
  test('has one section for each code, and no others', () => {
    expect(codes).toContain('ABORTED');
    expect(sections.map(({ code }) => code).sort()).toEqual([...codes].sort());
  });

  test.each(sections)('gives the fields, a cause and a remedy of $code', ({ text }) => {
    expect(text).toMatch(/^Fields: .+\n\n\| Cause \| Remedy \|\n\|---\|---\|\n\| .+ \| .+ \|$/m);
  });

  test('names every field that is written out where an error is made', () => {
    const made = library.matchAll(/new VmforkError\(\s*'(\w+)',[^;]*?,\s*\{([^{};]*)\},?\s*\)/g);
    const fields = [...made].flatMap(([, code, facts]) =>
      captures(facts.replace(/\([^()]*\)/g, ''), /(?:^|,)\s*(\w+)/g).map((field) => ({ code, field })),
    );
    expect(fields).toContainEqual({ code: 'TOOL_MISSING', field: 'debianPackage' });
    const lineOf = (code) =>
      /^Fields: .+/m.exec(sections.find((section) => section.code === code)?.text ?? '');
    const undocumented = fields.filter(
      ({ code, field }) => field !== 'cause' && !lineOf(code)?.[0].includes(`\`${field}\``),
    );
    expect(undocumented).toEqual([]);
  });
});

describe('the list of codes', () => {
  test('holds every code that the addon raises, which the compiler cannot check', () => {
    expect(addonCodes).toContain('HANDSHAKE_FAILED');
    expect(addonCodes.filter((code) => !codes.includes(code))).toEqual([]);
  });

  test('holds no code that nothing uses', () => {
    expect(codes.filter((code) => !addonCodes.includes(code) && !library.includes(`'${code}'`))).toEqual([]);
  });
});

describe('an error', () => {
  test('has its facts as fields, which cannot replace its code', () => {
    const cause = new Error('below');
    const error = new VmforkError('TIMEOUT', 'Too slow.', { cause, timeoutMs: 5, code: 'other' });
    expect(error).toBeInstanceOf(Error);
    expect(error).toMatchObject({ name: 'VmforkError', code: 'TIMEOUT', timeoutMs: 5, cause });
    expect(new VmforkError('CLOSED', 'Closed.')).not.toHaveProperty('cause');
  });

  test.each([
    ['ENOSPC', 'DISK_FULL', /Free some space/],
    ['EROFS', 'PERMISSION_DENIED', /access/],
    ['ENOENT', 'FILE_NOT_FOUND', /Check the path/],
    ['EADDRINUSE', 'ALREADY_EXISTS', /Remove it/],
    ['EMFILE', 'RESOURCE_LIMIT', /ulimit -n/],
    ['EIO', 'SYSTEM_ERROR', /^It failed\.$/],
  ])("from the system's %s becomes %s, and keeps its facts", (systemCode, code, remedy) => {
    const facts = { errno: -1, syscall: 'open', path: '/some/file' };
    const cause = Object.assign(new Error('It failed'), facts, { code: systemCode });
    expect(toVmforkError(cause)).toMatchObject({
      ...facts,
      code,
      cause,
      message: expect.stringMatching(remedy),
    });
  });

  test('of ours, or of misuse, passes through, and anything else that is thrown gets a code', () => {
    for (const error of [new VmforkError('CLOSED', 'Closed.'), new TypeError('No.'), new RangeError('No.')]) {
      expect(toVmforkError(error)).toBe(error);
    }
    for (const thrown of [undefined, null, 'text', 7, { message: 7 }, { code: 'constructor' }]) {
      expect(toVmforkError(thrown)).toMatchObject({ name: 'VmforkError', code: 'SYSTEM_ERROR' });
    }
  });
});
