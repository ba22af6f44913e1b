// An image on pmem, from a bucket, under the jailer.
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { Sandbox } from 'vmfork/sandbox';
import { BucketProxy, startBucket, whyNoBucket } from '../support/bucket.js';
import { guestTimeoutMs, runDir } from './fixtures.js';
import { create, debian, isRoot, openHost, patient, sh } from './sandboxes.js';

const title = `a sandbox starts from a bucket before its image is here, and what it keeps is whole${whyNoBucket ? ` (skipped: ${whyNoBucket})` : ''}`;

test.skipIf(whyNoBucket)(title, { tags: ['long'], timeout: 1_800_000 }, async ({ annotate }) => {
  await using bucket = await startBucket({ timeoutMs: guestTimeoutMs });
  using proxy = await BucketProxy.open(bucket.endpoint);
  const remote = bucket.options('linux', {
    endpoint: proxy.endpoint,
    timeoutMs: guestTimeoutMs,
    cacheBytes: 0,
  });
  await using origin = await openHost({ remote });
  const { uploadedBytes } = await Sandbox.push(origin, await debian(origin));

  const elsewhere = { dir: join(runDir(), 'elsewhere'), jailer: isRoot };
  await using other = await openHost({ ...elsewhere, remote });
  proxy.exchanges.length = 0;
  const box = await create(other, 'debian');
  await box.commands.run('true', patient);
  const fetched = proxy.exchanges.reduce((sum, { receivedBytes }) => sum + receivedBytes, 0);
  await annotate(
    `Pushed ${uploadedBytes} bytes. A first command took ${fetched}, in ${proxy.exchanges.length} requests.`,
  );
  expect(fetched).toBeLessThan(uploadedBytes / 4);

  const script = 'sha256sum /usr/bin/tar; cat /note';
  await box.files.write('/note', 'written there');
  await using fork = await box.fork();
  const seen = await sh(fork.children[0], script);
  expect(seen).toBe(`${await sh(await create(origin, 'debian'), 'sha256sum /usr/bin/tar')}\nwritten there`);

  await (await box.snapshot({ name: 'kept' })).close();
  await other.close();
  await using alone = await openHost({ ...elsewhere, remote: false });
  expect(await sh(await create(alone, 'kept'), script)).toBe(seen);
});
