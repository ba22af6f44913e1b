// Stages, and the cache of their steps.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import type { RunStep } from '#lib/images/index.js';
import { collectUnused } from '#lib/store/blobs/image-cache.js';
import {
  buildProject,
  listing,
  type Options,
  pathsOf,
  project,
  type Result,
  rootMark,
  textOf,
} from './dockerfiles.js';
import { failure, needing, scratch } from './harness.js';
import { serveRegistry } from './registry.js';
import { ociLayout, type TarEntry, tarOf } from './samples.js';

let runCount = 0;
/** `RUN a b` makes those files, with other bytes each time. A name that starts with "big" gets a device. */
const guest = ({ argv }: RunStep): TarEntry[] =>
  (argv.at(-1) as string).split(' ').map((name) => ({
    ...{ name, uid: 9 },
    content: `run ${runCount++}`.padEnd(name.startsWith('big') ? 256 * 1024 : 0),
  }));
const plainRoot = (dir: string, content: string) => ({
  [`${dir}/f`]: content,
  [`${dir}/${rootMark.name}`]: rootMark.content,
});
const ran = ({ runs }: Result) => runs.map(({ argv }) => argv.at(-1));
const entriesOf = (store: string, kind = '') =>
  fs.readdirSync(join(store, 'image-layers')).filter((key) => key.startsWith(kind));
const builder =
  (store = scratch()) =>
  (dir: string, options: Options = {}) =>
    buildProject(dir, { store, guest, ...options });

const stages = await needing('a build in steps');
describe.skipIf(stages.skip)(stages.title, () => {
  const several = `FROM scratch AS Tools
    RUN out/tool gone
    RUN .wh.gone
    FROM scratch AS unused
    RUN --mount=type=secret never
    FROM tools AS more
    RUN more
    FROM scratch
    COPY --from=tools / /first
    COPY --from=2 --chown=1 more /
    COPY --from=./image f /third/`;

  test('builds the stages that its target needs, each on files of its own', async () => {
    const dir = project(several, plainRoot('image', 'x'));
    const result = await builder()(dir);
    expect(ran(result)).toEqual(['out/tool gone', '.wh.gone', 'more']);
    expect(await pathsOf(result)).toEqual([
      'first',
      'first/out',
      'first/out/tool',
      'more',
      'third',
      'third/f',
    ]);
    expect(await listing(result)).toMatchObject({ 'first/out/tool': '100644 9/0', more: '100644 1/1' });
    expect(await pathsOf(await builder()(dir, { target: 'MORE' }))).toEqual(['more', 'out', 'out/tool']);
    await expect(builder()(dir, { target: 'x' })).rejects.toMatchObject(
      failure('NOT_FOUND', 'tools, unused, more'),
    );
  });

  test('reruns from the first step whose inputs changed, and says so', async () => {
    const text = 'FROM scratch\nRUN a\nCOPY src /src\nRUN b\nARG V\nRUN c\n';
    const [build, dir] = [builder(), project(text, { 'src/f': '1' })];
    const [file, dockerfile] = [join(dir, 'src/f'), join(dir, 'Dockerfile')];
    const first = await build(dir);
    fs.utimesSync(file, 5, 5);
    const second = await build(dir, { buildArgs: { HTTP_PROXY: 'x', OTHER: 'y' } });
    expect(second.root[0].id).toBe(first.root[0].id);
    expect(second.messages).toEqual([
      ...['[1/6] FROM scratch', '[2/6] RUN a (cached)', '[3/6] COPY src /src (cached)'],
      ...['[4/6] RUN b (cached)', '[5/6] ARG V', '[6/6] RUN c (cached)'],
    ]);
    expect(ran(await build(dir, { buildArgs: { V: '' } }))).toEqual(['c']);
    for (const change of [
      () => fs.writeFileSync(file, '2'),
      () => fs.chmodSync(file, 0o700),
      () => fs.renameSync(file, `${file}2`),
    ]) {
      change();
      expect(ran(await build(dir))).toEqual(['b', 'c']);
    }
    for (const [line, reruns] of Object.entries({
      'ENV A=1': 1,
      'USER a': 1,
      'WORKDIR /src': 1,
      'SHELL ["a"]': 1,
      'CMD a': 0,
    })) {
      fs.writeFileSync(dockerfile, text.replace('ARG V', line));
      expect((await build(dir)).runs, line).toHaveLength(reruns);
    }
  });

  test('with noCache replaces its steps, and never mixes them with those that followed the old ones', async () => {
    const build = builder();
    const [short, long] = [project('FROM scratch\nRUN a'), project('FROM scratch\nRUN a\nRUN b')];
    await build(long);
    const fresh = await build(short, { noCache: true });
    const again = await build(long);
    expect([ran(fresh), ran(again)]).toEqual([['a'], ['b']]);
    expect(await textOf(again, 'a')).toBe(await textOf(fresh, 'a'));
  });

  test("passes a RUN's failure on, and keeps the steps before it", async () => {
    const [build, dir, error] = [builder(), project('FROM scratch\nRUN a\nRUN b'), new Error('exit 1')];
    const failing = (step: RunStep) => (step.label.endsWith(':3') ? Promise.reject(error) : guest(step));
    await expect(build(dir, { guest: failing })).rejects.toBe(error);
    expect(ran(await build(dir))).toEqual(['b']);
    await expect(build(dir, { runStep: undefined })).rejects.toMatchObject(failure('UNSUPPORTED', ':2: RUN'));
  });

  test('stops between steps when it is aborted', async () => {
    const stop = new AbortController();
    const building = builder()(project('FROM scratch\nRUN a\nRUN b'), {
      signal: stop.signal,
      guest: () => {
        stop.abort();
        return [];
      },
    });
    await expect(building).rejects.toMatchObject({ code: 'ABORTED' });
  });

  test('counts all layers of a stage against maxRootMiB', async () => {
    const building = builder()(project('FROM scratch\nRUN big1 big2 big3\nRUN big4 big5'), { maxRootMiB: 1 });
    await expect(building).rejects.toMatchObject(failure('RESOURCE_LIMIT', '^Dockerfile:3: '));
  });

  test('makes the working directory again after a RUN removes it', async () => {
    expect(await pathsOf(await builder()(project('FROM scratch\nWORKDIR /w\nRUN .wh.w')))).toEqual(['w']);
  });

  test('agrees on one result with builds that run at once', async () => {
    const [build, dir] = [builder(), project('FROM scratch\nRUN a\nCOPY Dockerfile /\nRUN big')];
    const results = await Promise.all([build(dir), build(dir), build(dir)]);
    expect(new Set(results.map(({ root }) => root.map(({ id }) => id).join())).size).toBe(1);
  });

  test.for([
    ['step', 'result'],
    ['layer', 'changes.gz'],
  ])('runs a step again whose %s is damaged', async ([kind, file]) => {
    const [store, dir] = [scratch(), project('FROM scratch\nRUN a')];
    await builder(store)(dir);
    fs.writeFileSync(join(store, 'image-layers', entriesOf(store, kind)[0], file), '../x');
    expect([ran(await builder(store)(dir)), ran(await builder(store)(dir))]).toEqual([['a'], []]);
  });

  test('converts a plain base once, and holds only one root at a time', async () => {
    const store = scratch();
    const steps = Array.from({ length: 12 }, (_, index) => `RUN big${index}`);
    const dir = project(['FROM ./base', ...steps].join('\n'), plainRoot('base', 'x'.repeat(2 ** 22)));
    const [bases, earlier] = [new Set<number>(), new Set<string>()];
    const watching = (step: RunStep) => {
      const paths = step.files.root.map(({ path }) => path);
      for (const stats of paths.map((path) => fs.statSync(path)))
        if (stats.blocks >= 8192) bases.add(stats.ino);
      // A layer has a second link in the store, and a top or a bundle of a RUN has none.
      const left = [...earlier].filter((path) => !paths.includes(path) && fs.existsSync(path));
      expect(left.filter((path) => fs.statSync(path).nlink === 1)).toEqual([]);
      for (const path of paths) earlier.add(path);
      return guest(step);
    };
    const result = await builder(store)(dir, { guest: watching });
    expect(await pathsOf(result)).toHaveLength(13);
    expect(bases.size).toBe(1);
    expect(entriesOf(store, 'top')).toHaveLength(1);
    expect(entriesOf(store, 'bundle').length).toBeLessThan(5);
    expect(ran(await builder(store)(dir))).toEqual([]);
    fs.writeFileSync(join(dir, 'base/f'), 'y');
    expect(ran(await builder(store)(dir))).toHaveLength(12);
  });

  test('keeps the steps of all its stages through gc, for as long as its image exists', async () => {
    const [store, snapshot, dir] = [scratch(), scratch(), project(several, plainRoot('image', 'x'))];
    const gc = () => collectUnused(join(store, 'image-layers'), scratch(), false);
    const [kept, dropped] = [await builder(store)(dir), project('FROM scratch\nRUN other')];
    for (const { path, id } of kept.root) fs.linkSync(path, join(snapshot, id));
    const entries = entriesOf(store);
    for (const result of [kept, await builder(store)(dropped)]) fs.rmSync(result.dir, { recursive: true });
    await gc();
    expect(entriesOf(store)).toEqual(entries);
    const again = await builder(store)(dir);
    expect(ran(again)).toEqual([]);
    for (const path of [again.dir, snapshot]) fs.rmSync(path, { recursive: true });
    await gc();
    expect(entriesOf(store)).toEqual([]);
  });
});

const pulled = await needing('FROM and COPY --from', 'skopeo');
test.skipIf(pulled.skip)(`${pulled.title} pull images, with or without a tag`, async () => {
  const image = async (name: string) =>
    ociLayout({ layers: [await tarOf([{ name }])], config: { User: name } });
  const { address } = await serveRegistry({ latest: await image('a'), other: await image('b') });
  const text = `ARG AT\nFROM --platform=linux/x86_64 $AT/team/app\nCOPY --from=${address}/team/app:other / /o/`;
  const result = await buildProject(project(text), { buildArgs: { AT: address } });
  expect([await pathsOf(result), result.config.user]).toEqual([['a', 'o', 'o/b'], 'a']);
});
