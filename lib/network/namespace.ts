import { type FileHandle, open, readlink } from 'node:fs/promises';
import { PassThrough } from 'node:stream';
import { checkOptions } from '../base/arguments.js';
import { report } from '../base/diagnostics.js';
import { hasCode, type VmforkError } from '../base/errors.js';
import { streamTool } from '../base/run-tool.js';
import { Scope } from '../base/scope.js';
import type { WaitOptions } from '../base/waiting.js';
import { guestNetwork, type Link, pickFreeLink, tapMac, uplink } from './addresses.js';
import { Filter } from './filter.js';
import { checkLearnt, type LearntAddresses } from './learnt.js';
import { checkNetworkOptions, type NetworkOptions } from './options.js';
import { ip, runInside, runOnHost, toolTimeoutMs, unshare } from './tools.js';

export interface Namespace extends AsyncDisposable {
  /** A file to setns() into, until `close`. */
  readonly path: string;
  /**
   * Replaces all rules at once, and ends the connections that the new ones forbid. A failure leaves the old
   * rules. Calls take turns, and the signal has no effect once the change has begun.
   */
  update(options: NetworkOptions, wait?: WaitOptions): Promise<void>;
  /** The addresses that the guest has looked up, for `learn` in the namespace of a copy of that guest. */
  learnt(): LearntAddresses;
  /** Opens those whose names the rules allow, and remembers the rest for later rules. */
  learn(addresses: LearntAddresses, wait?: WaitOptions): Promise<void>;
  close(): Promise<void>;
}

export interface NamespaceOptions extends WaitOptions {
  /** Who may open the tap without privilege. */
  tapOwner?: { uid: number; gid: number };
}

const maxLinkAttempts = 16;
const nameTaken = /File exists\s+Command failed -:1$/;

/**
 * Makes the settings that only a process inside can, then says who it is and waits to be let go.
 * With ICMP's usual rate limit, a guest would hear of only one refused datagram a second.
 */
const settleIn = `set -e
echo 1 > /proc/sys/net/ipv4/ip_forward
echo 0 > /proc/sys/net/ipv4/icmp_ratemask
if [ -d /proc/sys/net/ipv6 ]; then echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6; fi
read -r pid rest < /proc/self/stat
echo "$pid"
read -r rest || true`;

/** It has no name, so it goes with its devices and rules once our descriptor and the VM are gone. */
export class VmNamespace implements Namespace {
  path = '';
  readonly #onClosed: () => void;
  readonly #scope = new Scope('network namespace');
  #file: FileHandle | undefined;
  #filter: Filter | undefined;
  #closing: Promise<void> | undefined;

  constructor(onClosed: () => void) {
    this.#onClosed = onClosed;
  }

  /** The caller closes the namespace if this fails. */
  async build(options: NetworkOptions, { tapOwner, signal }: NamespaceOptions): Promise<void> {
    await this.#open(signal);
    const link = await this.#joinToHost(signal);
    this.#filter = new Filter(this.path, link, this.#scope);
    await this.#filter.start(options, signal);

    const { tap, gateway, prefix } = guestNetwork;
    const owner = tapOwner ? ` user ${tapOwner.uid} group ${tapOwner.gid}` : '';
    const input = `tuntap add dev ${tap} mode tap${owner}
      link set ${tap} address ${tapMac} up
      address add ${gateway}/${prefix} dev ${tap}
      link set ${uplink} up
      address add ${link.source} peer ${link.hostAddress} dev ${uplink}
      address add ${link.trustedSource} dev ${uplink}
      route add default via ${link.hostAddress}\n`;
    await runInside(this.path, ip, ['-batch', '-'], { input, signal });
  }

  async update(options: NetworkOptions, wait: WaitOptions = {}): Promise<void> {
    const checked = checkNetworkOptions(options);
    const { signal } = checkOptions('options', wait, ['signal']);
    await this.#scope.run(signal, async (signal) => this.#filter?.update(checked, signal));
  }

  learnt(): LearntAddresses {
    return this.#filter?.learnt() ?? [];
  }

  async learn(addresses: LearntAddresses, wait: WaitOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', wait, ['signal']);
    if (checkLearnt(addresses).length === 0) return;
    await this.#scope.run(signal, async (signal) => this.#filter?.learn(addresses, signal));
  }

  /** Cuts the guest off. Deleting the inner end can never hit a link that another process now owns. */
  async disconnect(): Promise<void> {
    this.#filter?.closeRelay();
    if (!this.path) return;
    // There may be no link yet. One that cannot be deleted goes with the namespace.
    await runInside(this.path, ip, ['link', 'delete', uplink]).catch((error) => {
      if (!complains(error, /Cannot find device/)) report("deleting a VM's link", error);
    });
  }

  close(): Promise<void> {
    // Work in flight ends first, because `path` may lead to another VM's namespace once the file is closed.
    this.#closing ??= Promise.all([this.#scope.close(), this.disconnect()])
      .then(() => this.#file?.close())
      .finally(this.#onClosed);
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #open(signal: AbortSignal | undefined): Promise<void> {
    // Not process.pid, which differs when /proc belongs to an outer pid namespace.
    const self = await readlink('/proc/self');
    const input = new PassThrough();
    const options = { input, signal, timeoutMs: toolTimeoutMs };
    await streamTool(unshare, ['--net', '/bin/sh', '-c', settleIn], options, async (output) => {
      for await (const pid of output) {
        this.#file = await open(`/proc/${Number(String(pid))}/ns/net`);
        this.path = `/proc/${self}/fd/${this.#file.fd}`;
        input.end();
      }
    });
  }

  async #joinToHost(signal: AbortSignal | undefined): Promise<Link> {
    for (let attempt = 1; ; attempt++) {
      const link = await pickFreeLink();
      const input = `link add ${link.name} type veth peer name ${uplink} netns ${this.path}
        address add ${link.hostAddress} peer ${link.source}/31 dev ${link.name}
        link set ${link.name} up\n`;
      try {
        await runOnHost(ip, ['-batch', '-'], { input, signal });
        return link;
      } catch (error) {
        if (!complains(error, nameTaken) || attempt === maxLinkAttempts) throw error;
      }
    }
  }
}

function complains(error: unknown, complaint: RegExp): boolean {
  return hasCode(error, 'TOOL_FAILED') && complaint.test(String((error as VmforkError).stderr));
}
