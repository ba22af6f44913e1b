// A host and an internet, each a fresh network namespace, with no link to this machine's network.
import { type ChildProcess, execFile, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, readlinkSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect } from 'vitest';
import { guestNetwork } from '#lib/network/index.js';

const actors = fileURLToPath(new URL('actors.py', import.meta.url));
const ownerScript = fileURLToPath(new URL('owner.mjs', import.meta.url));
const nameServerScript = fileURLToPath(new URL('name-server.mjs', import.meta.url));
const env = { ...process.env, PATH: `/usr/sbin:/usr/bin:/sbin:/bin:${process.env.PATH}` };

export const hostAddress = '198.51.100.2';

export function whyNoLab(): string | undefined {
  if (process.getuid?.() !== 0) return 'it needs root';
  if (!existsSync('/dev/net/tun')) return 'there is no /dev/net/tun';
  const trial = 'ip link add type veth && nft add table inet t && python3 -V';
  const { status } = spawnSync('unshare', ['--net', '--mount', 'sh', '-c', trial], { env });
  return status === 0 ? undefined : 'it needs namespaces, veth, ip, nft and python3';
}

export const skip = whyNoLab();
export const titled = (title: string) => (skip ? `${title} (skipped: ${skip})` : title);
export const patiently = { timeout: 60_000 };

/** A program that runs in the lab, with its output as it comes. */
export interface Actor {
  pid: number;
  lines: string[];
  say(line: string): void;
}

/** A name's addresses, or the name for which it is an alias. name-server.mjs gives the special names. */
export type Zone = Record<string, string[] | string>;

/** A network namespace. */
export class NetNamespace {
  constructor(
    readonly lab: Lab,
    readonly path: string,
  ) {}

  async run(...command: string[]): Promise<string> {
    return (await promisify(execFile)('nsenter', [`--net=${this.path}`, ...command], { env })).stdout;
  }

  sh(script: string): Promise<string> {
    return this.run('sh', '-ec', script);
  }

  async ask(...requests: string[]): Promise<string[]> {
    return JSON.parse(await this.run('python3', actors, 'ask', ...requests));
  }

  /** Gives the datagrams that the server has received, as they come. */
  async serve(label: string, ...endpoints: string[]): Promise<string[]> {
    const command = [`--net=${this.path}`, 'python3', actors, 'serve', label, ...endpoints];
    return (await this.lab.start('nsenter', command)).lines;
  }

  /** Gives the queries that the server has received, each as 'PROTOCOL NAME HEX'. */
  async serveNames(address: string, zone: Zone): Promise<string[]> {
    const command = [`--net=${this.path}`, process.execPath, nameServerScript, address, JSON.stringify(zone)];
    return (await this.lab.start('nsenter', command)).lines;
  }

  /** Holds one connection for each 'PROTOCOL ADDRESS:PORT', and logs 'REQUEST WORD' or 'REQUEST ended'. */
  talk(role: 'client' | 'server', ...requests: string[]): Promise<Actor> {
    return this.lab.start('nsenter', [`--net=${this.path}`, 'python3', actors, 'talk', role, ...requests]);
  }

  /** Checks the answer to each request, which is made in the order given. */
  async expectAnswers(expected: Record<string, unknown>): Promise<void> {
    const requests = Object.keys(expected);
    const answers = await this.ask(...requests);
    expect(Object.fromEntries(requests.map((request, index) => [request, answers[index]]))).toEqual(expected);
  }
}

/** Its C library looks names up as a guest's would, and knows nothing of this machine's resolvers. */
export class Guest extends NetNamespace {
  override async ask(...requests: string[]): Promise<string[]> {
    const script = `mount -t tmpfs none /run
      echo nameserver ${guestNetwork.dns} > /run/resolv.conf; echo hosts: dns > /run/nsswitch.conf
      for file in resolv.conf nsswitch.conf; do
        target=$(readlink -m /etc/$file); case $target in /run/*) mkdir -p "\${target%/*}"; touch "$target"; esac
        mount --bind /run/$file "$target"
      done
      exec "$@"`;
    const command = ['unshare', '--mount', 'sh', '-ec', script, 'sh', 'python3', actors, 'ask', ...requests];
    return JSON.parse(await this.run(...command));
  }

  /** Sends DNS messages to the relay, and gives the replies. */
  async exchange(protocol: 'udp' | 'tcp', ...messages: Buffer[]): Promise<Buffer[]> {
    const args = [protocol, `${guestNetwork.dns}:53`, ...messages.map((message) => message.toString('hex'))];
    const replies: string[] = JSON.parse(await this.run('python3', actors, 'exchange', ...args));
    return replies.map((reply) => Buffer.from(reply, 'hex'));
  }
}

export class Owner {
  #orders = 0;

  constructor(readonly child: ChildProcess) {}

  call<Value = string>(order: string, ...args: unknown[]): Promise<Value> {
    const id = this.#orders++;
    return new Promise((resolve, reject) => {
      const listen = (reply: { id: number; value: Value; error?: object }) => {
        if (reply.id !== id) return;
        this.child.off('message', listen);
        if (reply.error) reject(Object.assign(new Error(), reply.error));
        else resolve(reply.value);
      };
      this.child.setMaxListeners(0).on('message', listen).send({ id, order, args });
    });
  }
}

export class Lab {
  host!: NetNamespace;
  internet!: NetNamespace;
  readonly #children: ChildProcess[] = [];
  readonly dir = mkdtempSync(join(tmpdir(), 'vmfork-network-'));

  static async open(internetAddresses: string[] = []): Promise<Lab> {
    const lab = new Lab();
    lab.host = await lab.#freshNamespace();
    lab.internet = await lab.#freshNamespace();
    await lab.host.sh(`ip link set lo up
      ip link add wan type veth peer name wan netns ${lab.internet.path}
      ip address add ${hostAddress}/24 dev wan; ip link set wan up; ip route add default via 198.51.100.1
      echo 1 > /proc/sys/net/ipv4/ip_forward`);
    await lab.internet.sh(`ip link set lo up; ip address add 198.51.100.1/24 dev wan; ip link set wan up
      ${internetAddresses.map((address) => `ip address add ${address} dev lo`).join('\n')}`);
    return lab;
  }

  /** A process on the lab's host, with a resolv.conf of its own and optionally without one program or with `ip` or `nft` wrapped. */
  owner({ nameServers = ['127.0.0.53'], uid = '', hide = '', ipScript = '', nftScript = '' } = {}): Owner {
    const resolvConf = join(this.dir, `resolv-${this.#children.length}.conf`);
    writeFileSync(resolvConf, nameServers.map((server) => `nameserver ${server}\n`).join(''));
    const bin = mkdtempSync(join(this.dir, 'bin-'));
    for (const [tool, body] of Object.entries({ ip: ipScript, nft: nftScript })) {
      if (body) writeFileSync(join(bin, tool), `#!/bin/sh\nPATH='${env.PATH}'\n${body}`, { mode: 0o755 });
    }
    const script = `mount --bind "$1" /etc/resolv.conf
      if [ -n "$2" ]; then mount --bind /dev/null "$(command -v "$2")"; fi
      shift 2; exec "$@"`;
    const node = [process.execPath, ownerScript, readlinkSync('/proc/self/ns/net'), uid];
    const args = [
      `--net=${this.host.path}`,
      'unshare',
      '--mount',
      'sh',
      '-ec',
      script,
      'sh',
      resolvConf,
      hide,
    ];
    const child = spawn('nsenter', [...args, ...node], {
      env: { ...env, PATH: `${bin}:${env.PATH}` },
      stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
    });
    this.#children.push(child);
    return new Owner(child);
  }

  /** A network stack on the far side of the namespace's tap, set up as a guest's would be. */
  async guest(namespace: string): Promise<Guest> {
    const { tap, mac, address, prefix, gateway } = guestNetwork;
    const { pid } = await this.start('nsenter', [`--net=${namespace}`, 'python3', actors, 'guest', tap]);
    const guest = new Guest(this, `/proc/${pid}/ns/net`);
    await guest.sh(`ip link set eth0 address ${mac} up; ip address add ${address}/${prefix} dev eth0
      ip route add default via ${gateway}`);
    return guest;
  }

  /** Waits for the program's first line. */
  async start(program: string, args: string[]): Promise<Actor> {
    const child = spawn(program, args, { env, stdio: ['pipe', 'pipe', 'inherit'] });
    this.#children.push(child);
    const lines: string[] = [];
    await new Promise((resolve, reject) => {
      createInterface(child.stdout).on('line', (line) => resolve(lines.push(line)));
      child.on('error', reject).on('exit', () => reject(new Error(`${args.join(' ')} ended early`)));
    });
    lines.shift();
    return { pid: child.pid as number, lines, say: (line) => child.stdin.write(`${line}\n`) };
  }

  /** The links and tables that the code under test has on the host. */
  async traces(): Promise<string[]> {
    return (await this.host.sh('ip -brief link; nft list tables')).match(/vmfork\w+/g) ?? [];
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const running = this.#children.filter((child) => child.exitCode === null && child.signalCode === null);
    await Promise.all(running.map((child) => child.kill('SIGKILL') && once(child, 'exit')));
    rmSync(this.dir, { recursive: true });
  }

  async #freshNamespace(): Promise<NetNamespace> {
    const { pid } = await this.start('unshare', ['--net', 'sh', '-c', 'echo ready; exec cat']);
    return new NetNamespace(this, `/proc/${pid}/ns/net`);
  }
}
