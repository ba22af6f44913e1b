import { VmforkError } from '../base/errors.js';
import { linkPrefix } from './addresses.js';
import { nft, runOnHost } from './tools.js';

interface Chain {
  family: string;
  table: string;
  name: string;
  hook?: string;
  policy?: string;
}

/** Matches the listing of a chain whose last rule refuses whatever has come so far. */
const finalRefusal =
  /\n\s*(counter packets \d+ bytes \d+ )?(log .*)?(drop|reject\b.*|xt target "?REJECT"?)\s*\}\s*\}\s*$/;
/** Signs that the administrator has dealt with VMs: by interface, by source, or by firewalld's default zone. */
const admissions = [
  new RegExp(`"${linkPrefix}\\*"`),
  /saddr 169\.254\.(0|64)\.0\//,
  /^\s*(goto|jump) filter_FWDI?_trusted$/m,
];

/** No rule of ours can undo a refusal in another table, and guests would only see time-outs. */
export async function checkFirewall(): Promise<void> {
  const { nftables } = JSON.parse(await runOnHost(nft, ['--json', 'list', 'chains'])) as {
    nftables: { chain?: Chain }[];
  };
  const commands = new Set<string>();
  for (const { chain } of nftables) {
    if (!chain || !(await blocksGuests(chain))) continue;
    for (const command of commandsToOpen(chain)) commands.add(command);
  }
  if (commands.size === 0) return;
  const message = `This machine's firewall drops the traffic of VMs. Let it through with:\n  ${[...commands].join('\n  ')}`;
  throw new VmforkError('UNSUPPORTED', message, { commands: [...commands] });
}

async function blocksGuests({ family, table, name, hook, policy }: Chain): Promise<boolean> {
  if (!['ip', 'inet'].includes(family) || (hook !== 'forward' && hook !== 'input')) return false;
  // Another host's table may go at any moment.
  if (table.startsWith(`${linkPrefix}_`)) return false;
  const list = (...what: string[]): Promise<string> => runOnHost(nft, ['--terse', 'list', ...what]);
  if (policy !== 'drop' && !finalRefusal.test(await list('chain', family, table, name))) return false;
  const rules = await list('table', family, table);
  return !admissions.some((admission) => admission.test(rules));
}

function commandsToOpen({ family, table, name, hook }: Chain): string[] {
  // firewalld rewrites its table at each reload. vmfork's own rules still keep guests from the host.
  if (table === 'firewalld') {
    const trust = `--zone=trusted --add-interface=${linkPrefix}+`;
    return [`firewall-cmd ${trust}`, `firewall-cmd --permanent ${trust}`];
  }
  // iptables refuses a table to which nft has added rules that it cannot express.
  const ofIptables = family === 'ip' && table === 'filter' && name === hook?.toUpperCase();
  const insert = ofIptables ? `iptables -I ${name}` : `nft insert rule ${family} ${table} ${name}`;
  const [outward, replies] = ofIptables
    ? [
        `-i ${linkPrefix}+ -j ACCEPT`,
        `-o ${linkPrefix}+ -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT`,
      ]
    : [`'iifname "${linkPrefix}*" accept'`, `'oifname "${linkPrefix}*" ct state established,related accept'`];
  return (hook === 'forward' ? [outward, replies] : [outward]).map((rule) => `${insert} ${rule}`);
}
