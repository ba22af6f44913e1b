// Container images whose layers are file systems under the guest's overlay.
import { readFileSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from 'vitest';
import type { Host } from 'vmfork';
import { type BootFiles, type BuildImageOptions, prepareBootFiles, type Sandbox } from 'vmfork/sandbox';
import { findTool } from '#lib/base/run-tool.js';
import { saved, scratch } from '../images/harness.js';
import { dockerSave, type TarEntry, tarOf } from '../images/samples.js';
import { fixtures, guestTimeoutMs } from './fixtures.js';
import { create, image, isRoot, openHost, patient, sh } from './sandboxes.js';

const sharedKiB = 8192;
const manyLayers = 104;
const slow = { timeout: 5 * guestTimeoutMs };
const long = { ...slow, tags: ['long'] };
/** Large enough for its layer to get a device. */
const ballast = (name: string, kib = 256): TarEntry => ({ name, content: Buffer.alloc(kib * 1024, name) });

let host: Host;
let base: Buffer;
beforeAll(async () => {
  host = await openHost();
  const content = readFileSync(await findTool({ program: 'busybox', debianPackage: 'busybox-static' }));
  const netRaw = `\x01\0\0\x02\0\x20${'\0'.repeat(14)}`;
  base = await tarOf([
    { name: 'bin/sh', content, mode: 0o755 },
    { name: 'capable/grep', content, mode: 0o755, pax: { 'SCHILY.xattr.security.capability': netRaw } },
    ...['gone', 'opaque/old', 'first', 'usr/lib/old'].map((name) => ({ name, content: 'old' })),
    { name: 'lib', type: 'symlink', linkname: 'usr/lib' },
    { name: 'home', type: 'directory', mode: 0o2750, uid: 100_000, gid: 7 },
    ballast('shared', sharedKiB),
  ]);
  return () => host.close();
});

async function imageOn(name: string, layers: TarEntry[][], options: Partial<BuildImageOptions> = {}) {
  const from = saved(await dockerSave({ layers: [base, ...(await Promise.all(layers.map(tarOf)))] }));
  return image(host, { name, from, kernel: fixtures().vmlinux, ...options });
}

const few = () =>
  imageOn('few-layers', [
    [
      ...['.wh.gone', 'opaque/.wh..wh..opq', 'opaque/new', 'lib/new', 'home/file'].map((name) => ({ name })),
      { name: 'second', type: 'link', linkname: 'first' },
      ballast('own'),
    ],
  ]);

/** With other devices too, which must find slots beside those of the root. */
function many(): Promise<string> {
  const layers = Array.from({ length: manyLayers }, (_, index) => [
    ballast(`many/${index}`),
    { name: 'last', content: `${index}` },
  ]);
  const drives = [{ path: saved(Buffer.alloc(2 ** 20, 'drive')) }];
  return imageOn('many-layers', layers, { drives, balloon: true });
}

test('a guest sees whiteouts, opaque directories, links, owners and capabilities', slow, async () => {
  const box = await create(host, await few());
  expect(await sh(box, 'echo /gon* /opaque/* /usr/lib/*')).toBe(
    '/gon* /opaque/new /usr/lib/new /usr/lib/old',
  );
  expect(await sh(box, 'stat -c "%a %u:%g" /home; test /first -ef /second; cat /second')).toBe(
    '2750 100000:7\nold',
  );
  expect(await sh(box, 'stat -c %d / /shared /own /first | uniq | wc -l')).toBe('1');
  const asNobody = { user: '65534', ...patient };
  const { stdout } = await box.commands.run(['/capable/grep', 'CapEff', '/proc/self/status'], asNobody);
  expect(stdout).toBe('CapEff:\t0000000000002000\n');
  expect(await sh(box, 'mv /usr /moved; echo " new" >>/moved/lib/old; cat /moved/lib/old')).toBe('old new');
});

test('an image of over 100 layers boots and forks', long, async () => {
  await using fork = await (await create(host, await many())).fork();
  const script = 'ls /many | wc -l; cat /last; echo; head -c 7 /many/57; echo; head -c 5 /dev/vdb';
  expect(await sh(fork.children[0], script)).toBe(`${manyLayers}\n${manyLayers - 1}\nmany/57\ndrive`);
});

/** The host's memory that holds a root's files: the guest's own page cache, and its share of the host's. */
async function cachedKiB(box: Sandbox): Promise<number> {
  const inGuest = Number(/^Cached: +(\d+)/m.exec(await box.files.read('/proc/meminfo'))?.[1]);
  const mappings = readFileSync(`/proc/${box.pid}/smaps`, 'utf8').matchAll(/ r--s .*?^Pss: +(\d+)/gms);
  return [...mappings].reduce((sum, [, pss]) => sum + Number(pss), inGuest);
}

async function inOneFile(name: string): Promise<BootFiles> {
  const from = saved(await dockerSave({ layers: [base, await tarOf([ballast(name)])] }));
  return prepareBootFiles({ from, kernel: fixtures().vmlinux, dir: join(scratch(), 'out') });
}

test.for<[string, number, (name: string) => Promise<string>]>([
  ['layers on pmem', 1, (name) => imageOn(name, [[ballast(name)]])],
  ['layers on block devices', 2, (name) => imageOn(name, [[ballast(name)]], { root: 'block' })],
  ['one file on pmem', 2, async (name) => image(host, { name, from: await inOneFile(name) })],
])('with %s, the guests of two images hold a common file %i times', long, async ([form, copies, make]) => {
  const boxes: Sandbox[] = [];
  for (const index of [0, 1])
    boxes.push(await create(host, await make(`${form.replaceAll(' ', '-')}-${index}`)));
  const total = async () => (await cachedKiB(boxes[0])) + (await cachedKiB(boxes[1]));
  for (const box of boxes) await sh(box, 'cat /first | wc -c');
  const before = await total();
  for (const box of boxes) await sh(box, 'cat /shared | wc -c');
  expect(((await total()) - before) / sharedKiB).toBeCloseTo(copies, 0);
});

test.skipIf(!isRoot)(`layers reach a jail${isRoot ? '' : ' (skipped: it needs root)'}`, slow, async () => {
  const from = await few();
  await using jailed = await openHost({ jailer: true });
  expect(await sh(await create(jailed, from), 'tail -c 4 /own; wc -c </shared')).toBe(
    `owno${sharedKiB * 1024}`,
  );
});

test('a root of 30 GiB boots with the default memory', long, async () => {
  const from = await inOneFile('large');
  // The device's size is what costs a guest memory, and holes spare the suite the writing of it.
  truncateSync(from.root, 30 * 2 ** 30);
  const box = await create(host, await image(host, { name: 'large', from, memoryMiB: undefined }));
  expect(await sh(box, 'blockdev --getsize64 /dev/vda; cat /first')).toBe(`${30 * 2 ** 30}\nold`);
});
