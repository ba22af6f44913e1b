import { createSocket, type RemoteInfo, type Socket as UdpSocket } from 'node:dgram';
import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { type AddressInfo, connect, createServer, isIP, isIPv6, type Server, type Socket } from 'node:net';
import { report, reporting } from '../base/diagnostics.js';
import { unless } from '../base/errors.js';

export interface RelayPorts {
  udp: number;
  tcp: number;
}

const dnsPort = 53;
const headerBytes = 12;
const maxQueryBytes = 4096;
const maxQueries = 64;
const maxConnections = 8;
const serverTimeoutMs = 2000;
const idleTimeoutMs = 10_000;
const relaying = "relaying a guest's DNS";

/** The servers that the host's C library would ask. */
export async function hostNameServers(): Promise<string[]> {
  const text = (await readFile('/etc/resolv.conf', 'utf8').catch(unless('ENOENT', 'EACCES'))) ?? '';
  const named = Array.from(text.matchAll(/^nameserver[ \t]+([^\s#;]+)/gm), ([, server = '']) => server);
  const servers = named.filter((server) => isIP(server));
  return servers.length > 0 ? servers : ['127.0.0.1'];
}

/**
 * Passes one guest's DNS traffic on, unread. NAT cannot do this, because a resolver on loopback,
 * such as systemd-resolved, answers only the host's own sockets.
 */
export class DnsRelay {
  readonly #servers: readonly string[];
  readonly #client: string;
  readonly #udp: UdpSocket = createSocket('udp4');
  readonly #tcp: Server = createServer({ allowHalfOpen: true });
  /** Each ends one exchange that is under way. */
  readonly #cancels = new Set<() => void>();
  #queries = 0;
  #closed = false;

  /** Only `client` is served: the host would accept packets for the relay's address on any interface. */
  constructor(servers: readonly string[], client: string) {
    this.#servers = servers;
    this.#client = client;
    this.#tcp.maxConnections = maxConnections;
    this.#udp
      .on('error', reporting(relaying))
      .on('message', (query, sender) => this.#relayQuery(query, sender));
    this.#tcp.on('error', reporting(relaying)).on('connection', (guest) => this.#relayConnection(guest));
  }

  async listen(address: string): Promise<RelayPorts> {
    await once(this.#udp.bind({ address, port: 0, exclusive: true }), 'listening');
    await once(this.#tcp.listen({ host: address, port: 0, exclusive: true }), 'listening');
    this.#udp.unref();
    this.#tcp.unref();
    return { udp: this.#udp.address().port, tcp: (this.#tcp.address() as AddressInfo).port };
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#udp.close();
    this.#tcp.close();
    for (const cancel of this.#cancels) cancel();
  }

  async #relayQuery(query: Buffer, { address, port }: RemoteInfo): Promise<void> {
    if (address !== this.#client || port === 0 || this.#queries >= maxQueries) return;
    if (query.length < headerBytes || query.length > maxQueryBytes) return;
    this.#queries++;
    for (const server of this.#servers) {
      const answer = await this.#ask(server, query);
      if (this.#closed) break;
      if (!answer) continue;
      this.#udp.send(answer, port, address, (error) => error && report(relaying, error));
      break;
    }
    this.#queries--;
  }

  #ask(server: string, query: Buffer): Promise<Buffer | undefined> {
    return new Promise((resolve) => {
      const socket = createSocket(isIPv6(server) ? 'udp6' : 'udp4').unref();
      const finish = (answer?: Buffer): void => {
        if (!this.#cancels.delete(cancel)) return;
        clearTimeout(timer);
        socket.close();
        resolve(answer);
      };
      const cancel = (): void => finish();
      const timer = setTimeout(cancel, serverTimeoutMs).unref();
      this.#cancels.add(cancel);
      socket.on('error', reporting(relaying)).on('error', cancel).on('message', finish);
      socket.on('connect', () => this.#cancels.has(cancel) && socket.send(query));
      socket.connect(dnsPort, server);
    });
  }

  async #relayConnection(guest: Socket): Promise<void> {
    let server: Socket | undefined;
    const cancel = (): void => {
      this.#cancels.delete(cancel);
      guest.destroy();
      server?.destroy();
    };
    this.#cancels.add(cancel);
    guest.unref().setTimeout(idleTimeoutMs, cancel).on('error', cancel).on('close', cancel);
    if (guest.remoteAddress !== this.#client) return cancel();

    for (const host of this.#servers) {
      const attempt = connect({ host, port: dnsPort, timeout: serverTimeoutMs }).unref();
      server = attempt;
      attempt.on('error', reporting(relaying)).on('timeout', () => attempt.destroy());
      await new Promise((resolve) => attempt.once('connect', resolve).once('close', resolve));
      if (guest.destroyed) return;
      if (attempt.destroyed) continue;
      guest.pipe(attempt.setTimeout(0).on('error', cancel)).pipe(guest);
      return;
    }
    cancel();
  }
}
