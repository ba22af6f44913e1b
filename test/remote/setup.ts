import { setMaxListeners } from 'node:events';
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { describe, onTestFinished } from 'vitest';
import { newId } from '#lib/base/ids.js';
import { Bucket } from '#lib/remote/bucket.js';
import { checkRemote } from '#lib/remote/options.js';
import { atEnd, shared } from '../lifetime.js';
import { BucketProxy, startBucket, whyNoBucket } from '../support/bucket.js';
import { lazyBenches, openHost } from '../vm/setup.js';

/** Real Firecracker if it is here, and otherwise the simulator. */
export const bench = lazyBenches.findLast(({ skip }) => !skip);
export const never = new AbortController().signal;
setMaxListeners(0, never);
const whyNot = whyNoBucket ?? (bench ? undefined : 'userfaultfd is not available');

/** Declares tests that share one SeaweedFS. Each call of `open` gives a folder of it, behind a proxy. */
export function withBucket(declare: (open: () => ReturnType<typeof openFolder>) => void): void {
  describe.skipIf(whyNot)(whyNot ? `skipped: ${whyNot}` : 'on SeaweedFS', () => {
    const server = shared(async () => {
      const started = await startBucket();
      atEnd(() => started[Symbol.asyncDispose]());
      return started;
    });
    declare(() => openFolder(server()));
  });
}

async function openFolder(server) {
  const prefix = `${newId('test')}/a b+é`;
  const proxy = await BucketProxy.open(server.endpoint);
  const direct = new Bucket(checkRemote(server.options(prefix)));
  onTestFinished(() => {
    proxy[Symbol.dispose]();
    direct.close();
  });
  const options = (more = {}) => server.options(prefix, { endpoint: proxy.endpoint, ...more });
  return {
    ...{ proxy, direct, options },
    env: { ...server.env, VMFORK_REMOTE: options().url },
    /** Another machine. With no room in its cache, it fetches only what is touched. */
    host: (remote = {}, more = {}) => openHost(bench.binary, { remote: options(remote), ...more }),
    keys: async (folder: string) => (await direct.list(folder, never)).map(({ key }) => key),
    /** Of the requests since the last call. */
    traffic() {
      const exchanges = proxy.exchanges.splice(0);
      const total = (field) => exchanges.reduce((sum, exchange) => sum + exchange[field], 0);
      return { exchanges, sent: total('sentBytes'), received: total('receivedBytes') };
    },
  };
}

export const onDemand = { cacheBytes: 0 };
export const isPiece = ({ method, path }) => method === 'GET' && /\/layers\/\w+\/\d+$/.test(path);

export function cachedBytes({ dir }): number {
  const cache = join(dir, 'remote-cache');
  const sizes = readdirSync(cache).map(
    (name) => statSync(join(cache, name, 'data'), { throwIfNoEntry: false })?.blocks ?? 0,
  );
  return 512 * sizes.reduce((sum, blocks) => sum + blocks, 0);
}
