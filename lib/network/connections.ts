import { connect } from 'node:net';
import { setImmediate } from 'node:timers/promises';
import { reporting } from '../base/diagnostics.js';
import type { Link } from './addresses.js';
import { type Connection, namespaceTable, probeRules } from './rules.js';
import { nft, runInside } from './tools.js';

type Element = { elem: { val: { concat: [string, number, number] } } };

const maxSockets = 64;

/** The TCP connections on which the guest may be waiting. The rules note them, as few hosts have `conntrack`. */
export async function listConnections(path: string): Promise<Connection[]> {
  const listing = await runInside(path, nft, ['--json', `list set ${namespaceTable} connections`]);
  const { nftables } = JSON.parse(listing) as { nftables: { set?: { elem?: Element[] } }[] };
  return nftables
    .flatMap(({ set }) => set?.elem ?? [])
    .map(({ elem }) => {
      const [address, port, guestPort] = elem.val.concat;
      return { address, port, guestPort };
    });
}

/**
 * Makes a guest that is only reading notice that its connections are forbidden. A reset needs a sequence number
 * that we lack, so each gets a SYN in its peer's name. The guest answers with an ACK, which the rules reset.
 */
export async function resetConnections(path: string, link: Link, connections: Connection[]): Promise<void> {
  if (connections.length === 0) return;
  await runInside(path, nft, ['-f', '-'], { input: probeRules(connections) });
  for (let first = 0; first < connections.length; first += maxSockets) {
    const sockets = connections.slice(first, first + maxSockets).map((_, index) => {
      const socket = connect({ host: link.source, port: first + index + 1 });
      return socket.on('error', reporting("resetting a guest's connection"));
    });
    // By then each SYN has gone.
    await setImmediate();
    for (const socket of sockets) socket.destroy();
  }
}
