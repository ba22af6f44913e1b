// What a Dockerfile's text means, and how its mistakes are reported.
// biome-ignore-all lint/suspicious/noTemplateCurlyInString: these are a Dockerfile's variables
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { expand } from '#lib/images/dockerfile/expand.js';
import { matches, pathPattern } from '#lib/images/dockerfile/glob.js';
import { toInstruction } from '#lib/images/dockerfile/instructions.js';
import { parseDockerfile } from '#lib/images/dockerfile/parse.js';
import { readStatements } from '#lib/images/dockerfile/statements.js';
import { checkDockerfileOptions } from '#lib/images/index.js';
import { buildProject, project, rootMark, textOf } from './dockerfiles.js';
import { failure, needing, saved, scratch } from './harness.js';
import { architecture, ociLayout, tarOf, writeFiles } from './samples.js';

const path = 'PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const values = new Map(Object.entries({ A: 'a.b.c', EMPTY: '' }));
const parsed = (text: string, timeoutMs?: number) =>
  parseDockerfile({ file: 'F', lines: text.split('\n'), hasBadBytes: false }, timeoutMs).instructions;
const soup = (...parts: string[]) =>
  fc.array(fc.constantFrom(...parts), { maxLength: 14, size: 'max' }).map((list) => list.join(''));

describe('expansion', () => {
  test.for([
    ['$A/${A}x $Ax $ $1a', 'a.b.c/a.b.cx  $ a'],
    [`'$A' "$A" \\$A "\\$A \\n" \\n`, '$A a.b.c $A $A \\n n'],
    ['${NO:-x} ${EMPTY:-x} ${EMPTY-x} ${NO-"$A"} ${A:-x}', 'x x  a.b.c a.b.c'],
    ['${NO:+x}|${EMPTY:+x}|${EMPTY+x}|${A:+${A}:}', '||x|a.b.c:'],
    ['${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x} ${A%?}', 'b.c c a.b a a.b.c a.b.'],
    ['${A/./-} ${A//./} ${A/.*/\\/} ${A//?/é}', 'a-b.c abc a\\/ ééééé'],
  ])('of %s', ([text, expected]) => {
    expect(expand(text, { values, escapeChar: '\\' })).toBe(expected);
  });

  test('gives text or a typed error, and keeps what is quoted', () => {
    const text = soup(...'${}:-+?#%/*\\"\'A ', '${A', '${NO');
    const property = fc.property(text, (word) => {
      const safe = word.replaceAll("'", '');
      expect(expand(`'${safe}'`, { values, escapeChar: '\\' })).toBe(safe);
      try {
        expand(word, { values, escapeChar: '\\' });
      } catch (error) {
        expect(error).toMatchObject({ code: 'INVALID_FILE' });
      }
    });
    fc.assert(property, { seed: 1, numRuns: 2000 });
  });
});

test('a wildcard matches what the same regular expression does, without its cost', () => {
  const property = fc.property(
    soup('a', 'b', '/', '?', '*a', '[^a]'),
    soup('a', 'b', '/'),
    (pattern, name) => {
      const regular = new RegExp(`^${pattern.replaceAll('?', '[^/]').replaceAll('*', '[^/]*')}$`);
      for (let end = 0; end <= name.length; end++) {
        const start = name.slice(0, end);
        expect(matches(pathPattern(pattern, false), [...start])).toBe(regular.test(start));
      }
    },
  );
  fc.assert(property, { seed: 2, numRuns: 500 });
  expect(matches(pathPattern(`${'*a'.repeat(60)}b`, true), [...'a'.repeat(250)])).toBe(false);
});

test('any text gives instructions in order, or an error with its line', () => {
  const keyword = fc.constantFrom('RUN ', 'COPY ', 'ENV ', 'ARG ', 'FROM ', 'CMD ', 'HEALTHCHECK ', '#', '');
  const rest = soup(...'\\"\'[],= a\t', '<<', '<<-', 'a=b', '--link', '--from=', '["a"]');
  const property = fc.property(fc.array(fc.tuple(keyword, rest), { maxLength: 4 }), (parts) => {
    const lines = parts.map((each) => each.join(''));
    let starts: number[];
    try {
      const { statements } = readStatements({ file: 'F', lines, hasBadBytes: false });
      starts = statements.map((each) => toInstruction(each).place.line);
    } catch (error) {
      expect(error).toMatchObject(failure('INVALID_FILE', /^F:[1-4]: /));
      return;
    }
    expect(starts).toEqual([...new Set(starts)].sort());
  });
  fc.assert(property, { seed: 3, numRuns: 2000 });
});

test.for([
  ['"a b" /c', ['"a', 'b"']],
  ['--link a\u3000b a /a', ['a\u3000b', 'a']],
  ['["a b", "/c"]', ['a b']],
] as const)('COPY %s has the sources that Docker sees', ([rest, sources]) => {
  expect(parsed(`COPY ${rest}`)).toMatchObject([{ sources }]);
});

test.for(['echo a', 'FROM scratch'])("an ONBUILD's heredoc of %j is not taken for instructions", (body) => {
  expect(() => parsed(`FROM scratch\nONBUILD RUN <<USER\\ a\n${body}\nUSER a`)).toThrow(
    expect.objectContaining(failure('UNSUPPORTED', '^F:2: ONBUILD with a heredoc')),
  );
});

test('text that would keep the parser busy is given up', () => {
  expect(() => parsed(`#a=${' '.repeat(100_000)}b\rc`, 50)).toThrow(
    expect.objectContaining(failure('RESOURCE_LIMIT', 'to parse')),
  );
});

test.for([
  { context: '' },
  { contexts: ['a=b'] },
  { contexts: { a: '' } },
  { contexts: { scratch: 'a' } },
  { target: 1 },
  { noCache: 'yes' },
  { buildArgs: ['A=1'] },
  { buildArgs: { A: 1 } },
])('the options %j are refused', (options) => {
  expect(() => checkDockerfileOptions(options as never)).toThrow(TypeError);
});

const dockerfile = await needing('a Dockerfile');
describe.skipIf(dockerfile.skip)(dockerfile.title, () => {
  const built = (text: string | Buffer, options = {}) => buildProject(project(text), options);
  const commandsOf = async (text: string) => (await built(text)).runs.map(({ argv }) => argv);
  const sh = (command: string) => ['/bin/sh', '-c', command];

  test('joins lines across comments and gaps, and leaves the text of a RUN to the shell', async () => {
    const text =
      'from scratch\nrun a \\  \n  # note\n\n  "$B" # c\\\\\nRUN ["x", "$y"]\nRUN [ -f x ]\nRUN [\'x\']';
    expect(await commandsOf(text)).toEqual([
      sh('a   "$B" # c\\\\'),
      ['x', '$y'],
      sh('[ -f x ]'),
      sh("['x']"),
    ]);
    const other = '# syntax=docker/dockerfile:1\n# escape=`\nFROM scratch\nRUN a\\\nRUN b `\nc';
    expect(await commandsOf(other)).toEqual([sh('a\\'), sh('b c')]);
  });

  test('has heredocs where BuildKit sees them', async () => {
    const runs = [
      ['<<EOF\n# kept\n\nUSER $x \\\n EOF\nEOF', '# kept\n\nUSER $x \\\n EOF\n'],
      ['<<-"E F"\n\t\ta\n\tE F', 'a\n'],
      ["cat << 'EOF' > a\nFROM x\nEOF"],
      ['cat 3<<A 4<<B\n1\nA\n2\nB'],
      ['echo "a <<EOF b" <<<c'],
    ];
    const text = `FROM scratch\n${runs.map(([run]) => `RUN ${run}\n`).join('')}`;
    expect(await commandsOf(text)).toEqual(runs.map(([run, command = run]) => sh(command)));
  });

  test('runs a heredoc that names its interpreter from a file, which is not kept', async () => {
    let script = '';
    const result = await buildProject(project('FROM scratch\nRUN <<EOF\n#!/bin/python\nprint(1)\nEOF'), {
      guest: async ({ files, argv }) => {
        script = await textOf(files, argv[2]);
        return [];
      },
    });
    expect(script).toBe('#!/bin/python\nprint(1)\n');
    expect(await textOf(result, result.runs[0].argv[2])).toBe('');
  });

  test('gives each RUN the settings in force', async () => {
    const text = `ARG G=global UNSEEN=1
      FROM --platform=$BUILDPLATFORM scratch AS first
      ARG G TARGETARCH GIVEN=default UNSET HIDDEN=arg
      ENV PATH=/x:$PATH HIDDEN=env OLD="$HIDDEN $UNSEEN" SPACE=a\\ b
      ENV LEGACY one  "$GIVEN"
      WORKDIR /a
      WORKDIR b/../$G/
      USER 7:8
      SHELL ["/bin/bash", "-lc"]
      FROM first
      RUN go`;
    let seen: unknown;
    const { runs } = await buildProject(project(text), {
      buildArgs: { GIVEN: '$G', UNDECLARED: '1', no_proxy: 'x' },
      guest: async ({ files }) => {
        seen = JSON.parse(await textOf(files, '/etc/vmfork/image.json'));
        return [];
      },
    });
    expect(seen).toEqual({
      env: [path.replace('=', '=/x:'), 'HIDDEN=env', 'OLD=arg ', 'SPACE=a b', 'LEGACY=one  $G'],
      ...{ workdir: '/a/global', user: '7:8', shell: ['/bin/bash', '-lc'] },
    });
    expect(runs).toMatchObject([{ argv: ['/bin/bash', '-lc', 'go'], label: 'Dockerfile:11' }]);
    const envs = { G: 'global', TARGETARCH: architecture, GIVEN: '$G', no_proxy: 'x', NO_PROXY: 'x' };
    expect(runs[0].envs).toEqual(envs);
  });

  test.for<[string, object]>([
    [
      'LABEL a="b c"\nEXPOSE 80\nMAINTAINER me\nSTOPSIGNAL 9\nVOLUME /v',
      { cmd: ['old'], healthcheck: ['up'] },
    ],
    ['ENTRYPOINT ["e"]\nHEALTHCHECK NONE', { entrypoint: ['e'] }],
    ['CMD c d\nENTRYPOINT e', { entrypoint: sh('e'), cmd: sh('c d'), healthcheck: ['up'] }],
    ['CMD []\nHEALTHCHECK --retries=2 CMD ok\nSHELL ["z"]', { shell: ['z'], healthcheck: ['z', 'ok'] }],
  ])("changes its base's commands with %j", async ([text, commands]) => {
    const config = { Env: ['PATH=/own'], Cmd: ['old'], Healthcheck: { Test: ['CMD', 'up'] } };
    const dir = project(`FROM ./base\n${text}`);
    writeFiles(join(dir, 'base'), ociLayout({ layers: [await tarOf([{ name: 'f' }])], config }));
    expect((await buildProject(dir)).config).toEqual({
      env: ['PATH=/own'],
      workdir: '/',
      user: 'root',
      ...commands,
    });
  });

  test('means the same under any name, with CRLF, a BOM or a comment in Latin-1', async () => {
    const text = '# escape=\\\n# é\nFROM scratch\nENV A=1 \\\n B=2\nRUN <<EOF\nx\nEOF\n';
    const forms = [text.replaceAll('\n', '\r\n'), `\ufeff${text}`, text.trim(), Buffer.from(text, 'latin1')];
    for (const form of forms) {
      const { config, runs } = await buildProject('', { from: saved(form, 'recipe.txt') });
      expect([config.env, runs[0].argv]).toEqual([[path, 'A=1', 'B=2'], sh('x\n')]);
    }
  });

  test.for<[string | Buffer, string, RegExp]>([
    ['', 'INVALID_FILE', /:1: The file has no FROM/],
    ['\nFORM scratch', 'INVALID_FILE', /:2: "FORM" is not an instruction/],
    ['# escape=x', 'INVALID_FILE', /:1: "x" cannot be the escape/],
    ['# check=a\n# check=b', 'INVALID_FILE', /:2: The check directive is repeated/],
    ['RUN a\nFROM scratch', 'INVALID_FILE', /:1: Only ARG/],
    ['FROM $NONE', 'INVALID_FILE', /:1: .* is empty/],
    ['FROM ./absent', 'FILE_NOT_FOUND', /:1: .*absent.* is not in the context/],
    ['FROM Not::Valid', 'INVALID_FILE', /:1: .* not an image's name/],
    ['FROM --platform=windows/arm scratch', 'UNSUPPORTED_PLATFORM', /:1: "windows/],
    ['# syntax=other/frontend\nFROM scratch', 'UNSUPPORTED', /:1: The syntax/],
    [Buffer.from('\ufeffFROM scratch', 'utf16le'), 'INVALID_FILE', /:1: .*UTF-16/],
    [Buffer.from('FROM scratch\nENV A=é', 'latin1'), 'INVALID_FILE', /:2: .*not UTF-8/],
    ['FROM scratch\rRUN a\r', 'INVALID_FILE', /:1: .*CR alone/],
  ])('is refused if it is %j', async ([text, code, message]) => {
    await expect(built(text)).rejects.toMatchObject(failure(code, message));
  });

  test.for<[string, string, string]>([
    ['ONBUILD RUN a', 'UNSUPPORTED', 'ONBUILD'],
    ['RUN --mount=type=cache,target=/c a', 'UNSUPPORTED', '--mount'],
    ['RUN --network=none a', 'UNSUPPORTED', '--network'],
    ['ADD $URL /', 'UNSUPPORTED', 'URL'],
    ['ADD git@127.0.0.1:a/b.git /', 'UNSUPPORTED', 'git'],
    ['COPY --form=a b c', 'INVALID_FILE', 'not a flag'],
    ['COPY --from=1 b c', 'INVALID_FILE', 'not an earlier stage'],
    ['COPY --chmod=999 Dockerfile c', 'INVALID_FILE', 'not a mode'],
    ['COPY absent /', 'FILE_NOT_FOUND', 'not in the context'],
    ['COPY [a /', 'INVALID_FILE', 'pattern'],
    ['COPY a', 'INVALID_FILE', 'destination'],
    ['RUN <<EOF\na\n EOF', 'INVALID_FILE', 'has no end'],
    ['ENV A="b', 'INVALID_FILE', 'closing "'],
    ['ENV A=b c', 'INVALID_FILE', 'has no value'],
    ['VOLUME [""]', 'INVALID_FILE', 'no path'],
    ['ENV A', 'INVALID_FILE', 'has no value'],
    ['ENV =b', 'INVALID_FILE', 'has no name'],
    ['RUN []', 'INVALID_FILE', 'no argument'],
    ['RUN ["\\u0000"]', 'INVALID_FILE', 'without NUL'],
    ['WORKDIR ${A:1}', 'INVALID_FILE', 'substitution'],
    ['SHELL bash', 'INVALID_FILE', 'JSON'],
    ['CMD ["a", 1]', 'INVALID_FILE', 'only strings'],
  ])('is refused for %j before anything is done', async ([line, code, message]) => {
    const store = scratch();
    const building = built(`FROM scratch\nARG URL=http://127.0.0.1/a\nRUN a\n${line}`, { store });
    await expect(building).rejects.toMatchObject({
      ...failure(code, `^Dockerfile:4: .*${message}`),
      line: 4,
    });
    expect(readdirSync(store)).toEqual([]);
  });

  test.for([
    ['size', '#'.repeat(2 ** 20), /larger than 1 MiB/],
    ['instructions', 'USER a\n'.repeat(1000), /:1001: .*1000 instructions/],
    ['variables', `ENV A=a\n${'ENV A=$A$A\n'.repeat(40)}`, /1 MiB/],
  ] as const)('is refused past the limit on its %s', async ([, text, message]) => {
    await expect(built(`FROM scratch\n${text}`)).rejects.toMatchObject(failure('RESOURCE_LIMIT', message));
  });

  test('is not an archive of that name, which takes none of its options', async () => {
    const dir = project(await tarOf([{ name: 'FROM scratch', content: 'x' }, rootMark]));
    expect(await textOf(await buildProject(dir), 'FROM scratch')).toBe('x');
    await expect(buildProject(dir, { target: 'a' })).rejects.toThrow(/^target has no effect/);
  });
});
