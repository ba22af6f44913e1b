// Runs the code under test inside the namespace that plays the host, on the orders of lab.ts.
import { readlinkSync } from 'node:fs';
import { Networks } from '#lib/network/index.js';

const [realNamespace, uid] = process.argv.slice(2);
if (readlinkSync('/proc/self/ns/net') === realNamespace) throw new Error('This is the real network.');
if (uid) process.setuid(Number(uid));

const networks = new Networks();
const namespaces = new Map();
const orders = {
  async create(options, { abortAfterMs, ...settings } = {}) {
    if (abortAfterMs !== undefined) settings.signal = AbortSignal.timeout(abortAfterMs);
    const namespace = await networks.create(options, settings);
    namespaces.set(namespace.path, namespace);
    return namespace.path;
  },
  update: (path, options, { aborted } = {}) =>
    namespaces.get(path).update(options, { signal: aborted ? AbortSignal.abort() : undefined }),
  learnt: async (path) => namespaces.get(path).learnt(),
  learn: (path, addresses) => namespaces.get(path).learn(addresses),
  closeOne: (path) => namespaces.get(path).close(),
  close: () => networks.close(),
};

process.on('message', ({ id, order, args }) => {
  orders[order](...args).then(
    (value) => process.send({ id, value }),
    (error) => process.send({ id, error: { ...error, message: error.message } }),
  );
});
