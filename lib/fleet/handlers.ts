// Answers the calls that calls.ts declares.
import { unless, VmforkError } from '../base/errors.js';
import type { AdminCalls, Handlers, PeerCalls } from './calls.js';
import { drain } from './drain.js';
import { type OwnedParts, startHere } from './owned-operations.js';
import type { Target } from './peers.js';
import { listHosts, setState } from './tables/hosts.js';

export function peerCallsOf(parts: OwnedParts): Handlers<PeerCalls> {
  const { db, membership, owner } = parts;
  return {
    start: startHere(parts),
    claim: async (call, args) => ({ vm: await owner.claim(call, args) }),
    owns: async ({ signal }, { id }) => ({
      owns: (await owner.find(id, signal).then(Boolean, unless('CLOSED'))) ?? false,
    }),
    status: async () => ({ steadyMs: membership.steadyMs }),
    async drain(call, { cancel }) {
      if (!cancel) return drain(parts, call);
      await setState(db, membership.id, 'ready');
      return { moved: [], paused: [], failed: [] };
    },
  };
}

export function adminCallsOf(
  { db, membership, bucket }: OwnedParts,
  targetOf: (id: string) => Promise<Target>,
): Handlers<AdminCalls> {
  return {
    hosts: (_call, { all }) => listHosts(db, all),
    publish: ({ signal }, { snapshot, ...options }) => bucket.publish(snapshot, options, signal),
    async drain(call, { host = membership.id, cancel }) {
      const [found, ...others] = (await listHosts(db)).filter(({ id, name }) => host === id || host === name);
      if (!found)
        throw new VmforkError('NOT_FOUND', `There is no host ${JSON.stringify(host)}. See "vmfork hosts".`);
      if (others.length > 0)
        throw new TypeError(`Several hosts are named ${JSON.stringify(host)}. Give one's id.`);
      return (await targetOf(found.id)).ask('drain', call, { cancel });
    },
  };
}
