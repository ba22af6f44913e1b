// Where FROM and --from may lead, and what a base brings along.
import { mkdirSync, symlinkSync } from 'node:fs';
import { join, relative } from 'node:path';
import { describe, expect, test } from 'vitest';
import { ImageNames } from '#lib/images/dockerfile/image-names.js';
import { Workspace } from '#lib/images/workspace.js';
import { buildProject, listing, pathsOf, project, textOf } from './dockerfiles.js';
import { build, failure, listRoot, needing, rootDirectory, saved, scratch } from './harness.js';
import { ociLayout, type TarEntry, tarOf, tarOfFiles, writeFiles } from './samples.js';

const imageWith = async (config: object, entries: TarEntry[] = [{ name: 'f', content: 'base' }]) =>
  tarOfFiles(ociLayout({ layers: [await tarOf(entries)], config }));

const paths = await needing('a path in FROM or --from');
describe.skipIf(paths.skip)(paths.title, () => {
  test('stays in the context', async () => {
    const [dir, outside] = [scratch(), rootDirectory({ secret: 'x' })];
    symlinkSync(outside, join(dir, 'absolute'));
    symlinkSync(relative(dir, outside), join(dir, 'relative'));
    symlinkSync('..', join(dir, 'up'));
    // Read as UTF-8, the name of this directory is that of the link beside it.
    mkdirSync(Buffer.concat([Buffer.from(`${dir}/`), Buffer.of(0xff)]));
    symlinkSync(Buffer.of(0xff), join(dir, 'bytes'));
    symlinkSync(outside, join(dir, '\ufffd'));
    const above = relative(dir, outside);
    const refusal = failure('FILE_NOT_FOUND', '^Dockerfile:2: .* is not in the context.*--build-context');
    writeFiles(dir, { Dockerfile: 'ARG AT\nFROM $AT' });
    for (const AT of [outside, above, './absolute', './relative', `./up${above.slice(2)}`, './bytes']) {
      await expect(buildProject(dir, { buildArgs: { AT } }), AT).rejects.toMatchObject(refusal);
    }
    writeFiles(dir, { Dockerfile: 'FROM scratch\nCOPY --from=./relative secret /' });
    await expect(buildProject(dir)).rejects.toMatchObject(refusal);
  });

  test('starts at the context, follows its links, and sees what it ignores', async () => {
    const context = writeFiles(scratch(), { 'in/base.tar': await imageWith({}), '.dockerignore': '*' });
    symlinkSync('/in', join(context, 'link'));
    expect(await textOf(await buildProject(project('FROM ./link/base.tar'), { context }), 'f')).toBe('base');
  });

  test('is not a Dockerfile', async () => {
    await expect(buildProject(project('FROM ./Dockerfile'))).rejects.toMatchObject(
      failure('UNSUPPORTED', ':1: .* is a Dockerfile'),
    );
  });
});

const named = await needing('contexts');
describe.skipIf(named.skip)(named.title, () => {
  test('names sources anywhere, in place of images and stages', async () => {
    const dir = project(`FROM scratch AS tools
      RUN never
      FROM 127.0.0.1:1/app:latest
      COPY --from=tools t /a
      COPY --from=0 t /b
      COPY --from=./absent t /c`);
    const tools = rootDirectory({ t: 'tool' });
    const contexts = { '127.0.0.1:1/app': saved(await imageWith({})), tools, './absent': tools, unused: 'x' };
    const result = await buildProject(dir, { contexts });
    expect([await pathsOf(result), result.runs]).toEqual([['a', 'b', 'c', 'f'], []]);
    expect((await buildProject(dir, { contexts, target: 'tools' })).runs).toEqual([]);
    await expect(
      buildProject(dir, { contexts: { ...contexts, tools: join(tools, 'absent') } }),
    ).rejects.toMatchObject(failure('FILE_NOT_FOUND', ':4: .*absent does not exist'));
  });
});

test('a name in contexts matches with or without what Docker would fill in', () => {
  const dir = scratch();
  const names = new ImageNames({ 'library/a': dir }, { dir, rules: [] }, new Workspace(dir, undefined));
  const spellings = ['a', 'a:latest', 'docker.io/library/a', 'a:1', 'b/a', '127.0.0.1/library/a'];
  expect(spellings.filter((name) => names.isGiven(name))).toEqual(spellings.slice(0, 3));
});

const triggers = await needing("a base's triggers");
describe.skipIf(triggers.skip)(triggers.title, () => {
  test('run once after its FROM, and not for a COPY from it', async () => {
    const OnBuild = ['ENV A=1', 'COPY own /$A', 'RUN <<EOF\nfirst\nEOF'];
    const files = { base: await imageWith({ OnBuild }), own: 'x' };
    const result = await buildProject(project('FROM ./base AS a\nRUN second\nFROM a\nRUN third', files));
    expect(result.runs.map(({ argv, label }) => [argv[2], label])).toEqual([
      ['first\n', 'Dockerfile:1'],
      ['second', 'Dockerfile:2'],
      ['third', 'Dockerfile:4'],
    ]);
    expect(await pathsOf(result)).toEqual(['1', 'f']);
    expect(result.messages).toContain('[2/7] ONBUILD ENV A=1');
    const copied = await buildProject(project('FROM scratch\nCOPY --from=./base / /', files));
    expect([await pathsOf(copied), copied.runs]).toEqual([['f'], []]);
  });

  test.for<[unknown, string, string]>([
    ['COPY --from=./base f /', 'UNSUPPORTED', 'not supported as a trigger'],
    ['FROM scratch', 'UNSUPPORTED', 'not supported as a trigger'],
    ['RUN --mount=type=ssh a', 'UNSUPPORTED', 'not supported as a trigger'],
    ['COPY absent /', 'FILE_NOT_FOUND', 'not in the context'],
    ['NOPE', 'INVALID_FILE', 'not an instruction'],
    ['RUN a\nRUN b', 'INVALID_FILE', 'one instruction'],
    [1, 'INVALID_FILE', 'OnBuild is not a list'],
  ])('are refused at the FROM for %j, before any runs', async ([trigger, code, message]) => {
    const dir = project('\nFROM ./base', { base: await imageWith({ OnBuild: ['RUN a', trigger] }) });
    await expect(
      buildProject(dir, { guest: () => Promise.reject(new Error('It ran.')) }),
    ).rejects.toMatchObject(failure(code, `^Dockerfile:2: .*${message}`));
  });
});

const volumes = await needing('a VOLUME');
describe.skipIf(volumes.skip)(volumes.title, () => {
  const base = () =>
    imageWith({ Volumes: { '/new/deep': {}, '/kept/': {}, '/link': {} } }, [
      { name: 'kept', type: 'directory', mode: 0o700, uid: 5 },
      { name: 'link', type: 'symlink', linkname: '/target' },
    ]);

  test("in an image's configuration is a directory", async () => {
    expect(await listRoot(await build(await base()))).toMatchObject({
      'new/deep': { mode: '40755', uid: 0 },
      kept: { mode: '40700', uid: 5 },
      target: { mode: '40755' },
    });
  });

  test('is a directory in the finished image, and in no step', async () => {
    const text = 'FROM ./base AS a\nENV V=v\nUSER 7\nVOLUME /$V /w\nRUN a\nFROM a\nVOLUME ["/x y"]';
    let seen: string[] = [];
    const result = await buildProject(project(text, { base: await base() }), {
      guest: async ({ files }) => {
        seen = await pathsOf(files);
        return [];
      },
    });
    expect(seen).toEqual(['kept', 'link']);
    const made = ['new/deep', 'target', 'v', 'w', 'x y'].map((path) => [path, '40755 0/0']);
    expect(await listing(result)).toMatchObject({ ...Object.fromEntries(made), kept: '40700 5/0' });
  });

  test('is refused where a file is', async () => {
    await expect(buildProject(project('FROM scratch\nCOPY Dockerfile /f\nVOLUME /f'))).rejects.toMatchObject(
      failure('INVALID_FILE', 'VOLUME "/f" is not a directory'),
    );
  });
});
