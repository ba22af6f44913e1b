import { readFile } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { findTool, runTool } from '../base/run-tool.js';
import { linkPrefix } from './addresses.js';
import { ip, nft, nsenter, unshare } from './tools.js';

interface Chain {
  family: string;
  table: string;
  name: string;
  hook?: string;
  policy?: string;
}

const netAdmin = 1n << 12n;
const sysAdmin = 1n << 21n;

/** Fails with the remedy unless guests can have a network here. It changes nothing. */
export async function checkNetworkSupport(): Promise<void> {
  await checkPrivilege();
  for (const tool of [ip, nft, unshare, nsenter]) await findTool(tool);
  await checkForwarding();
  await checkFirewall();
}

async function checkPrivilege(): Promise<void> {
  const status = await readFile('/proc/self/status', 'utf8');
  const held = BigInt(`0x${/^CapEff:\s*(\w+)/m.exec(status)?.[1] ?? 0}`);
  if (held & netAdmin && held & sysAdmin) return;
  const message =
    'A VM network needs root, with CAP_NET_ADMIN and CAP_SYS_ADMIN. Run as root, or leave the network off.';
  throw new VmforkError('PERMISSION_DENIED', message);
}

/** The setting covers the whole machine and would outlive us, so it is the administrator's to make. */
async function checkForwarding(): Promise<void> {
  if (Number(await readFile('/proc/sys/net/ipv4/ip_forward', 'utf8')) !== 0) return;
  const command = 'sysctl -w net.ipv4.ip_forward=1';
  const message =
    `A VM network needs IPv4 forwarding, which is off. Turn it on with: ${command}\n` +
    "That also lets this machine route for its neighbours; vmfork's docs/network.md shows how to prevent it.";
  throw new VmforkError('UNSUPPORTED', message, { commands: [command] });
}

/** No rule of ours can undo a drop in another table, and guests would only see time-outs. */
async function checkFirewall(): Promise<void> {
  const { nftables } = JSON.parse(await runTool(nft, ['--json', 'list', 'chains'])) as {
    nftables: { chain?: Chain }[];
  };
  const commands: string[] = [];
  for (const { chain } of nftables) {
    if (!chain || !dropsGuestTraffic(chain)) continue;
    const rules = await runTool(nft, ['--terse', 'list', 'table', chain.family, chain.table]);
    if (!rules.includes(`"${linkPrefix}*"`)) commands.push(...commandsToOpen(chain));
  }
  if (commands.length === 0) return;
  const message = `This machine's firewall drops the traffic of VMs. Let it through with:\n  ${commands.join('\n  ')}`;
  throw new VmforkError('UNSUPPORTED', message, { commands });
}

function dropsGuestTraffic({ family, hook, policy }: Chain): boolean {
  return policy === 'drop' && ['ip', 'inet'].includes(family) && (hook === 'forward' || hook === 'input');
}

function commandsToOpen({ family, table, name, hook }: Chain): string[] {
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
