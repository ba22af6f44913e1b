// An image on pmem, from a bucket.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { Sandbox } from 'vmfork/sandbox';
import { findTool } from '#lib/base/run-tool.js';
import { atEnd, shared } from '../lifetime.js';
import { BucketProxy, startBucket, whyNoBucket } from '../support/bucket.js';
import { firecrackerPath, fixtures, guestTimeoutMs, runDir } from './fixtures.js';
import { create, image, isRoot, openHost, sh } from './sandboxes.js';

const long = { tags: ['long'], timeout: 1_800_000 };
const mib = 2 ** 20;
const storeNamed = (name: string) => join(runDir(), `store-${name}`);

describe.skipIf(whyNoBucket)(`from a bucket${whyNoBucket ? ` (skipped: ${whyNoBucket})` : ''}`, long, () => {
  const pushed = shared(async () => {
    const bucket = await startBucket({ timeoutMs: guestTimeoutMs });
    const proxy = await BucketProxy.open(bucket.endpoint);
    atEnd(() => bucket[Symbol.asyncDispose]());
    atEnd(() => proxy[Symbol.dispose]());
    const from = join(runDir(), 'remote-root');
    fs.mkdirSync(join(from, 'bin'), { recursive: true });
    fs.copyFileSync(
      await findTool({ program: 'busybox', debianPackage: 'busybox-static' }),
      join(from, 'bin/sh'),
    );
    fs.writeFileSync(join(from, 'large'), Buffer.alloc(16 * mib, 'of the image\n'));

    const remote = bucket.options('linux', {
      endpoint: proxy.endpoint,
      timeoutMs: guestTimeoutMs,
      cacheBytes: 0,
    });
    await using origin = await openHost({ remote });
    const setup = ['echo prepared >/note'];
    await image(origin, {
      name: 'pushed',
      from,
      kernel: fixtures().vmlinux,
      memoryMiB: 192,
      diskMiB: 16,
      setup,
    });
    return { proxy, remote, ...(await Sandbox.push(origin, 'pushed')) };
  });

  test('a sandbox starts before its image is here, under the jailer, and what it keeps is whole', async () => {
    const { proxy, remote, uploadedBytes } = pushed();
    const elsewhere = { dir: storeNamed('lazy'), jailer: isRoot };
    await using other = await openHost({ ...elsewhere, remote });
    proxy.exchanges.length = 0;
    const box = await create(other, 'pushed');
    const script = 'head -n 1 /large; cat /note';
    expect(await sh(box, `echo there >>/note; ${script}`)).toBe('of the image\nprepared\nthere');
    expect(proxy.exchanges.reduce((sum, { receivedBytes }) => sum + receivedBytes, 0)).toBeLessThan(
      uploadedBytes / 3,
    );

    await using fork = await box.fork();
    const seen = await sh(fork.children[0], script);
    await (await box.snapshot({ name: 'kept' })).close();
    await other.close();
    await using alone = await openHost({ ...elsewhere, remote: false });
    expect(await sh(await create(alone, 'kept'), script)).toBe(seen);
  });

  test('a guest that needs a page of its image which cannot be had ends with that error', async () => {
    const { proxy, remote } = pushed();
    await using other = await openHost({ dir: storeNamed('cut-off'), remote });
    const box = await create(other, 'pushed');
    await sh(box, 'head -c 4096 /large | wc -c');
    const manifest = await other.remote.find('pushed', new AbortController().signal);
    const ofImage = manifest.files.flatMap(({ layers }) => layers.map(({ id }) => id));
    proxy.intercept = async ({ path }, pass) =>
      ofImage.some((id) => path.includes(id))
        ? { status: 404, body: Buffer.from('<Code>NoSuchKey</Code>') }
        : pass();
    await expect(sh(box, 'head -c 16000000 /large | wc -c')).rejects.toThrow();
    proxy.intercept = (_exchange, pass) => pass();
    expect(await box.vm.exited).toMatchObject({ reason: 'failed', error: { code: 'REMOTE_FAILED' } });
  });

  test('a host with another Firecracker boots the image again, once', async () => {
    const firecracker = join(runDir(), 'other-firecracker');
    const script = `[ "$1" = --version ] && exec echo Firecracker v1.16.99\nexec '${firecrackerPath()}' "$@"`;
    fs.writeFileSync(firecracker, `#!/bin/sh\n${script}\n`, { mode: 0o755 });
    await using other = await openHost({ dir: storeNamed('foreign'), firecracker, remote: pushed().remote });
    await expect(other.restore('pushed')).rejects.toMatchObject({ code: 'INCOMPATIBLE' });
    expect(await sh(await create(other, 'pushed'), 'cat /note')).toBe('prepared');
    const kept = await other.snapshots.list();
    expect(kept).toMatchObject([{ name: 'pushed@192M-1cpu', origin: { firecracker: '1.16.99' } }]);
    await create(other, 'pushed');
    expect(await other.snapshots.list()).toEqual(kept);
  });
});
