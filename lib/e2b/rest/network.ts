// E2B's network rules as vmfork's.
import { isIPv6 } from 'node:net';
import { z } from 'zod';
import type { ArgsOf } from '../../daemon/client.js';
import type { Rules } from '../sandboxes.js';

const everything = '0.0.0.0/0';
const destinations = z.array(z.string().min(1).max(300)).max(1023);

export const ruleFields = { allowOut: destinations, denyOut: destinations, dnsServers: destinations };

export function toNetwork(rules: Rules): NonNullable<ArgsOf<'updateVm'>['network']> {
  const { allowInternetAccess, allowOut: allow = [], denyOut = [], dnsServers = [] } = rules;
  // IPv6 is always closed.
  const deny = denyOut.filter((entry) => !isIPv6(entry.replace(/\/\d+$/, '')));
  if (allowInternetAccess === false) deny.push(everything);
  const asksForMore = allow.length + dnsServers.length > 0;
  // These two also suit a VM that has no network device.
  if (!asksForMore && deny.includes(everything)) return false;
  if (!asksForMore && deny.length === 0) return true;
  return { allow, deny, ...(dnsServers.length > 0 && { dns: dnsServers }) };
}
