import { createSocket } from 'node:dgram';
import { readFile } from 'node:fs/promises';
import { connect, isIP, isIPv6, type Socket } from 'node:net';
import { reporting } from '../base/diagnostics.js';
import { unless } from '../base/errors.js';

export type Transport = 'udp' | 'tcp';

const dnsPort = 53;
const timeoutsMs = { udp: 2000, tcp: 4000 };
const asking = 'asking a name server for a guest';

/** The servers that the host's C library would ask. */
export async function hostNameServers(): Promise<string[]> {
  const text = (await readFile('/etc/resolv.conf', 'utf8').catch(unless('ENOENT', 'EACCES'))) ?? '';
  const named = Array.from(text.matchAll(/^nameserver[ \t]+([^\s#;]+)/gm), ([, server = '']) => server);
  const servers = named.filter((server) => isIP(server));
  return servers.length > 0 ? servers : ['127.0.0.1'];
}

/** The server's first message, or nothing after a failure, a time-out or the signal. */
export function askServer(
  server: string,
  transport: Transport,
  query: Buffer,
  signal: AbortSignal,
): Promise<Buffer | undefined> {
  return new Promise((resolve) => {
    let isOver = false;
    const finish = (answer?: Buffer): void => {
      if (isOver) return;
      isOver = true;
      clearTimeout(timer);
      signal.removeEventListener('abort', cancel);
      close();
      resolve(answer);
    };
    const cancel = (): void => finish();
    const close = (transport === 'udp' ? askByUdp : askByTcp)(server, query, finish);
    const timer = setTimeout(cancel, timeoutsMs[transport]).unref();
    signal.addEventListener('abort', cancel);
  });
}

function askByUdp(server: string, query: Buffer, finish: (answer?: Buffer) => void): () => void {
  const socket = createSocket(isIPv6(server) ? 'udp6' : 'udp4').unref();
  socket.on('error', reporting(asking)).on('error', () => finish());
  socket.on('message', finish).on('connect', () => socket.send(query));
  socket.connect(dnsPort, server);
  return () => socket.removeAllListeners('connect').close();
}

function askByTcp(host: string, query: Buffer, finish: (answer?: Buffer) => void): () => void {
  const socket = connect({ host, port: dnsPort }).unref().on('error', reporting(asking));
  socket.write(framed(query));
  readFrames(socket)
    .next()
    .then(
      ({ value }) => finish(value),
      () => finish(),
    );
  return () => socket.destroy();
}

/** Over TCP each message follows its length. */
export function framed(message: Buffer): Buffer {
  return Buffer.concat([Buffer.from([message.length >> 8, message.length & 255]), message]);
}

/** Throws at a message that is longer than `maxBytes`, and if the socket fails or is destroyed. */
export async function* readFrames(socket: Socket, maxBytes = 65535): AsyncGenerator<Buffer, undefined> {
  let held = Buffer.alloc(0);
  for await (const chunk of socket) {
    held = Buffer.concat([held, chunk]);
    while (held.length >= 2) {
      const end = 2 + held.readUInt16BE(0);
      if (end - 2 > maxBytes) throw new RangeError(`A DNS message is longer than ${maxBytes} bytes.`);
      if (held.length < end) break;
      yield held.subarray(2, end);
      held = held.subarray(end);
    }
  }
}
