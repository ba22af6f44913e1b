import { createSocket, type RemoteInfo, type Socket as UdpSocket } from 'node:dgram';
import { once, setMaxListeners } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { report, reporting } from '../base/diagnostics.js';
import { ended } from '../base/waiting.js';
import { askServer, framed, readFrames, type Transport } from './dns-servers.js';
import { isHostName } from './host-names.js';
import type { LearntAddresses } from './learnt.js';
import type { Policy } from './policy.js';

export interface RelayPorts {
  udp: number;
  tcp: number;
}

interface Settings {
  policy: Policy;
  servers: readonly string[];
  /** Aborts when these settings no longer hold. */
  replaced: AbortController;
}

const maxQueryBytes = 4096;
const maxQueries = 64;
/** The rules limit packets, but one packet of TCP holds many queries. */
const maxQueriesPerSecond = 1000;
const maxConnections = 8;
const idleTimeoutMs = 10_000;
const relaying = "relaying a guest's DNS";

let messages: Promise<typeof import('./dns-messages.js')> | undefined;

/**
 * Answers one guest's DNS queries by asking the servers. NAT cannot do this even where every name is allowed,
 * because a resolver on loopback, such as systemd-resolved, answers only the host's own sockets.
 */
export class DnsRelay {
  readonly #client: string;
  readonly #learn: (addresses: LearntAddresses) => Promise<void>;
  readonly #udp: UdpSocket = createSocket('udp4');
  readonly #tcp: Server = createServer({ allowHalfOpen: true });
  readonly #connections = new Set<Socket>();
  #settings: Settings | undefined;
  #queries = 0;
  #second = { start: 0, queries: 0 };
  #closed = false;

  /**
   * Only `client` is served: the host would accept packets for the relay's address on any interface.
   * An answer waits for `learn`, so that its addresses are open when the guest gets it.
   */
  constructor(client: string, learn: (addresses: LearntAddresses) => Promise<void>) {
    this.#client = client;
    this.#learn = learn;
    this.#tcp.maxConnections = maxConnections;
    this.#udp
      .on('error', reporting(relaying))
      .on('message', (query, sender) => this.#serveUdp(query, sender));
    this.#tcp.on('error', reporting(relaying)).on('connection', (guest) => this.#serveTcp(guest));
  }

  async listen(address: string): Promise<RelayPorts> {
    await once(this.#udp.bind({ address, port: 0, exclusive: true }), 'listening');
    await once(this.#tcp.listen({ host: address, port: 0, exclusive: true }), 'listening');
    this.#udp.unref();
    this.#tcp.unref();
    return { udp: this.#udp.address().port, tcp: (this.#tcp.address() as AddressInfo).port };
  }

  /** Queries that are under way start again with these settings. */
  use(policy: Policy, servers: readonly string[]): void {
    if (this.#closed) return;
    this.#settings?.replaced.abort();
    this.#settings = { policy, servers, replaced: new AbortController() };
    setMaxListeners(0, this.#settings.replaced.signal);
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#udp.close();
    this.#tcp.close();
    this.#settings?.replaced.abort();
    this.#settings = undefined;
    for (const guest of this.#connections) guest.destroy();
  }

  async #serveUdp(query: Buffer, { address, port }: RemoteInfo): Promise<void> {
    if (address !== this.#client || port === 0 || query.length > maxQueryBytes) return;
    if (this.#queries >= maxQueries) return;
    this.#queries++;
    const reply = await this.#reply(query, 'udp').catch(reporting(relaying));
    this.#queries--;
    if (reply && !this.#closed)
      this.#udp.send(reply, port, address, (error) => error && report(relaying, error));
  }

  async #serveTcp(guest: Socket): Promise<void> {
    const drop = (): void => void guest.destroy();
    guest.unref().setTimeout(idleTimeoutMs, drop).on('error', drop);
    // A connection counts until its last query ends, or a guest could leave any number of them behind.
    if (guest.remoteAddress !== this.#client || this.#connections.size >= maxConnections) return drop();
    this.#connections.add(guest);
    // What a guest does to its own connection is no failure of ours.
    await ended(this.#converse(guest));
    this.#connections.delete(guest);
    drop();
  }

  async #converse(guest: Socket): Promise<void> {
    for await (const query of readFrames(guest, maxQueryBytes)) {
      const reply = await this.#reply(query, 'tcp').catch(reporting(relaying));
      if (!reply || guest.destroyed) return;
      await new Promise((resolve) => guest.write(framed(reply), resolve));
    }
  }

  async #reply(message: Buffer, transport: Transport): Promise<Buffer | undefined> {
    if (!this.#isWithinRate()) return undefined;
    messages ??= import('./dns-messages.js');
    const dns = await messages;
    if (!dns.expectsReply(message)) return undefined;
    const query = dns.readQuery(message);
    const failure = (code: keyof typeof dns.responseCodes): Buffer =>
      dns.failureFor(message, dns.responseCodes[code], query);
    if (!query) return failure('formatError');

    const resolve = async ({ policy, servers, replaced: { signal } }: Settings): Promise<Buffer> => {
      // Not REFUSED, which musl ignores until its time runs out.
      if (!policy.relays(query.name)) return failure('noSuchName');
      for (const server of servers) {
        const sent = dns.writeQuery(query);
        const received = await askServer(server, transport, sent, signal);
        if (signal.aborted) break;
        const answer = received && dns.answerFor(query, sent, received);
        if (!answer) continue;
        const addresses = isHostName(query.name) ? dns.addressesIn(answer, query) : [];
        try {
          await this.#learn(addresses.map((address) => ({ name: query.name, address })));
          return answer;
        } catch (error) {
          if (!this.#closed) report("opening a name's addresses", error);
          break;
        }
      }
      return failure('serverFailure');
    };
    for (let settings = this.#settings; settings; settings = this.#settings) {
      const reply = await resolve(settings);
      if (settings === this.#settings) return reply;
    }
    return undefined;
  }

  #isWithinRate(): boolean {
    const now = performance.now();
    if (now - this.#second.start >= 1000) this.#second = { start: now, queries: 0 };
    return ++this.#second.queries <= maxQueriesPerSecond;
  }
}
