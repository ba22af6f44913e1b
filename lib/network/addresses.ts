import { randomInt } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';

export interface GuestNetwork {
  tap: string;
  mac: string;
  address: string;
  prefix: number;
  gateway: string;
  dns: string;
}

/** The same in every VM, because a child inherits these in its parent's memory. */
export const guestNetwork: Readonly<GuestNetwork> = Object.freeze({
  tap: 'tap0',
  mac: '06:00:a9:fe:00:02',
  address: '169.254.0.2',
  prefix: 30,
  gateway: '169.254.0.1',
  dns: '169.254.0.1',
});

/** Constant, so that the ARP entry that a child inherits stays right. */
export const tapMac = '06:00:a9:fe:00:01';

/** Each namespace is joined to the host by a veth pair: `uplink` inside, `vmfork<slot>` outside. */
export const uplink = 'uplink';
export const linkPrefix = 'vmfork';
export const linkRange = '169.254.64.0/18';
const slots = 4096;

/**
 * A namespace tells the host which connections may end at the host itself by the source that it gives them.
 * So the host's rules are the same for all VMs, and never change.
 */
export interface Link {
  name: string;
  hostAddress: string;
  /** Even. */
  source: string;
  /** Odd, and next after `source`. */
  trustedSource: string;
}

/** Another process may pick the same one; the kernel gives the name, and so its addresses, to only one. */
export async function pickFreeLink(): Promise<Link> {
  const devices = await readFile('/proc/self/net/dev', 'utf8');
  const taken = new Set(devices.match(/[^\s:]+(?=:)/g));
  const first = randomInt(slots);
  for (let step = 0; step < slots; step++) {
    const slot = (first + step) % slots;
    if (!taken.has(`${linkPrefix}${slot}`)) return linkAt(slot);
  }
  throw new VmforkError(
    'RESOURCE_LIMIT',
    `This machine has ${slots} VMs with a network. Close some of them.`,
  );
}

function linkAt(slot: number): Link {
  const address = (index: number): string => `169.254.${64 + (slot >> 6)}.${(slot % 64) * 4 + index}`;
  return {
    name: `${linkPrefix}${slot}`,
    hostAddress: address(1),
    source: address(2),
    trustedSource: address(3),
  };
}
