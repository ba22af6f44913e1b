import { guestNetwork, type Link, linkPrefix, uplink } from './addresses.js';
import type { RelayPorts } from './dns-relay.js';
import type { Opening } from './learnt.js';
import { type Destination, formatRange, neverReachable } from './options.js';
import type { Policy, Rule } from './policy.js';

/** What the rules of one VM are made from. */
export interface Ruleset {
  link: Link;
  relay: RelayPorts;
  policy: Policy;
  /** Connections carry the number of the rules that admitted them, so a new one has each judged again. */
  generation: number;
  /** The host refuses these by itself, except on a connection that earlier rules made a trusted one. */
  hostRanges: readonly Destination[];
}

/** A guest's TCP connection. */
export interface Connection {
  address: string;
  port: number;
  guestPort: number;
}

export const namespaceTable = 'inet vmfork';

/** Refusing, unlike dropping, makes a guest's program fail at once. */
const refuseChain = `chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmpx type admin-prohibited
  }`;

const maxDnsPacketsPerSecond = 1000;

const maxConnections = 1024;
const trustMark = 1;
const probeMark = 2;

/** The first two hold what names have opened. `connections` is for connections.ts. */
const sets = `table ${namespaceTable} {
  set named { type ipv4_addr; }
  set named_ports { type ipv4_addr . inet_service; }
  set connections {
    type ipv4_addr . inet_service . inet_service; flags dynamic, timeout; timeout 7d; size ${maxConnections}
  }
}`;

/** These read a connection's destination, so they judge the packets of both directions. */
const destination = 'ct original ip daddr';
const destinationPort = 'ct original proto-dst';

/** The whole policy of one VM, for its own namespace. It replaces any earlier one in a single transaction. */
export function namespaceRules(ruleset: Ruleset, openings: Iterable<Opening>): string {
  const { link, relay, policy, generation, hostRanges } = ruleset;
  const { tap, address, gateway, dns } = guestNetwork;
  const redirects = Object.entries(relay).map(
    ([protocol, port]) =>
      `iifname "${tap}" ip daddr ${dns} ${protocol} dport 53 dnat ip to ${link.hostAddress}:${port}`,
  );
  const inbound = '{ ip saddr . tcp sport . tcp dport }';
  return `${sets}
flush table ${namespaceTable}
table ${namespaceTable} {
  ${refuseChain}
  chain pass {
    ct status dnat accept
    iifname "${uplink}" tcp flags & (syn | ack) == syn | ack update @connections ${inbound}
    iifname "${uplink}" tcp flags & (fin | rst) != 0 delete @connections ${inbound}
    iifname "${tap}" tcp flags & rst != 0 delete @connections { ip daddr . tcp dport . tcp sport }
    accept
  }
  chain trust {
    meta mark set ${trustMark} ct mark set ${generation} goto pass
  }
  chain admit {
    ${hostRanges.map(refusal).join('\n')}
    ct mark set ${generation} goto pass
  }
  ${nameChains(policy)}
  chain probes {
  }
  chain arrival {
    type filter hook prerouting priority -300
    meta nfproto != ipv4 drop
    iifname "${tap}" ip saddr != ${address} drop
    iifname "${uplink}" ip saddr ${link.hostAddress} ip daddr ${link.source} tcp flags & (syn | ack) == syn jump probes
  }
  chain names {
    type nat hook prerouting priority -100
    ${redirects.join('\n')}
  }
  chain input {
    type filter hook input priority 0; policy drop
    iifname "${tap}" ip daddr ${gateway} icmp type echo-request accept
    iifname "${tap}" goto refuse
  }
  chain output {
    type filter hook output priority 0; policy drop
    oifname "${tap}" accept
    ct state related accept
  }
  chain forward {
    type filter hook forward priority 0; policy drop
    iifname "${tap}" ct status dnat limit rate over ${maxDnsPacketsPerSecond}/second burst ${maxDnsPacketsPerSecond} packets drop
    ct state established,related ct mark ${generation} goto pass
    meta mark ${probeMark} meta l4proto tcp delete @connections ${inbound} accept
    ct state invalid,related,untracked drop
    iifname != "${tap}" ct state new drop
    ct status dnat goto ${policy.hasDns ? 'trust' : 'refuse'}
    ${destination} { ${neverReachable.join(', ')} } goto refuse
    ${policy.rules.map((rule) => sending(rule, chainFor(rule))).join('\n')}
    goto admit
  }
  chain departure {
    type nat hook postrouting priority 100
    oifname "${uplink}" meta mark ${trustMark} snat ip to ${link.trustedSource}
    oifname "${uplink}" snat ip to ${link.source}
  }
}
${namedSets(openings)}`;
}

/** Replaces what names have opened. */
export function namedSets(openings: Iterable<Opening>): string {
  const fill = (set: string, elements: Opening[]): string =>
    `flush set ${namespaceTable} ${set}\n` +
    (elements.length > 0 ? `add element ${namespaceTable} ${set} { ${elements.join(', ')} }\n` : '');
  const all = [...openings];
  const addresses = all.filter((element) => !element.includes(' '));
  const withPorts = all.filter((element) => element.includes(' '));
  return fill('named', addresses) + fill('named_ports', withPorts);
}

/** Turns the host's SYN to port n of the namespace into one from the peer of the nth connection, from 1. */
export function probeRules(connections: readonly Connection[]): string {
  const rules = connections.map(
    ({ address, port, guestPort }, index) =>
      `add rule ${namespaceTable} probes tcp dport ${index + 1} notrack meta mark set ${probeMark} ` +
      `ip saddr set ${address} tcp sport set ${port} ` +
      `ip daddr set ${guestNetwork.address} tcp dport set ${guestPort} accept\n`,
  );
  return rules.join('');
}

/**
 * The host's table, which the kernel removes when the program that added it ends.
 * It judges packets before any DNAT, so a port that the host publishes for a container counts as the host's.
 */
export function hostRules(table: string): string {
  const links = `"${linkPrefix}*"`;
  return `table inet ${table} {
  flags owner
  ${refuseChain}
  chain arrival {
    type filter hook prerouting priority -150
    iifname != ${links} accept
    meta nfproto != ipv4 drop
    ip saddr & 0.0.0.1 == 0.0.0.1 accept
    fib daddr type != unicast goto refuse
  }
  chain departure {
    type nat hook postrouting priority 100
    iifname ${links} masquerade
  }
}`;
}

/** A second chance for what the rules for addresses refuse. It never leads to `trust`, and so to the host. */
function nameChains({ opensByName, closedToNames, closedPorts }: Policy): string {
  return `chain named_address {
    ${opensByName ? closedToNames.map(refusal).join('\n') : 'goto refuse'}
    goto admit
  }
  chain denied {
    ${forTcpAndUdp(`${destination} . ${destinationPort} @named_ports goto named_address`)}
    ${closedPorts.map((port) => forTcpAndUdp(`${destinationPort} ${port} goto refuse`)).join('\n')}
    ${destination} @named goto named_address
    goto refuse
  }`;
}

function chainFor({ allows, prefix }: Rule): string {
  if (!allows) return 'denied';
  // Only an entry for a single address can open the host itself.
  return prefix === 32 ? 'trust' : 'admit';
}

function refusal(range: Destination): string {
  return sending(range, 'refuse');
}

function sending(range: Destination, chain: string): string {
  const address = `${destination} ${formatRange(range)}`;
  if (!range.port) return `${address} goto ${chain}`;
  return forTcpAndUdp(`${address} ${destinationPort} ${range.port} goto ${chain}`);
}

/** nft knows the type of a connection's port only after a single protocol. */
function forTcpAndUdp(rule: string): string {
  return `meta l4proto tcp ${rule}\nmeta l4proto udp ${rule}`;
}
