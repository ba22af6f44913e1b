import { guestNetwork, type Link, linkPrefix, uplink } from './addresses.js';
import type { RelayPorts } from './dns-relay.js';
import {
  type Destination,
  formatRange,
  type NetworkOptions,
  neverReachable,
  parseDestination,
} from './options.js';

const closedByDefault: readonly string[] = [
  '10.0.0.0/8',
  '172.16.0.0/12',
  '192.168.0.0/16',
  '100.64.0.0/10', // carrier-grade NAT
  '169.254.0.0/16', // link-local
  '192.0.0.0/24', // protocol assignments
  '198.18.0.0/15', // benchmarking
  '224.0.0.0/4', // multicast
  '240.0.0.0/4', // reserved, and broadcast
  // Clouds' metadata and credential services are listed singly, so that allowing a range leaves them closed.
  '169.254.169.254',
  '169.254.170.2',
  '169.254.170.23',
  '100.100.100.200',
  '168.63.129.16',
  '192.0.0.192',
];

/** Refusing, unlike dropping, makes a guest's program fail at once. */
const refuseChain = `chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmpx type admin-prohibited
  }`;

const maxDnsPacketsPerSecond = 1000;

interface Rule extends Destination {
  verdict: string;
}

/** The whole policy of one VM, for its own namespace. */
export function namespaceRules(options: NetworkOptions, link: Link, relay: RelayPorts | undefined): string {
  const { tap, address, gateway, dns } = guestNetwork;
  const redirects = Object.entries(relay ?? {}).map(
    ([protocol, port]) =>
      `iifname "${tap}" ip daddr ${dns} ${protocol} dport 53 dnat ip to ${link.hostAddress}:${port}`,
  );
  return `table inet vmfork {
  ${refuseChain}
  chain trust {
    meta mark set 1 accept
  }
  chain arrival {
    type filter hook prerouting priority -300
    meta nfproto != ipv4 drop
    iifname "${tap}" ip saddr != ${address} drop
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
    ct state established,related accept
    iifname != "${tap}" drop
    ct state != new drop
    ct status dnat goto trust
    ip daddr { ${neverReachable.join(', ')} } goto refuse
    ${orderedRules(options).map(formatRule).join('\n')}
    accept
  }
  chain departure {
    type nat hook postrouting priority 100
    oifname "${uplink}" meta mark 1 snat ip to ${link.trustedSource}
    oifname "${uplink}" snat ip to ${link.source}
  }
}
`;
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

/** The first match decides. The sort is stable, so among equals `deny` beats `allow`, which beats a default. */
function orderedRules({ allow = [], deny = [] }: NetworkOptions): Rule[] {
  const refuse = (entry: string): Rule => ({ ...parseDestination(entry), verdict: 'goto refuse' });
  const accept = (entry: string): Rule => {
    const destination = parseDestination(entry);
    // Only an entry for a single address can open the host itself.
    return { ...destination, verdict: destination.prefix === 32 ? 'goto trust' : 'accept' };
  };
  const rank = ({ prefix, port }: Rule): number => prefix * 2 + (port ? 1 : 0);
  const rules = [...deny.map(refuse), ...allow.map(accept), ...closedByDefault.map(refuse)];
  return rules.sort((a, b) => rank(b) - rank(a));
}

function formatRule(rule: Rule): string {
  const port = rule.port ? ` meta l4proto { tcp, udp } th dport ${rule.port}` : '';
  return `ip daddr ${formatRange(rule)}${port} ${rule.verdict}`;
}
