import { readFile } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { findTool } from '../base/run-tool.js';
import { checkFirewall } from './firewall.js';
import { networkTools } from './tools.js';

const netAdmin = 1n << 12n;
const sysAdmin = 1n << 21n;

/** Fails with the remedy unless guests can have a network here. It changes nothing. */
export async function checkNetworkSupport(): Promise<void> {
  await checkPrivilege();
  for (const tool of networkTools) await findTool(tool);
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
