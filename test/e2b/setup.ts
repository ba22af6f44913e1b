import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer, type IncomingMessage, type RequestListener, request } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { onTestFinished, vi } from 'vitest';
import { startGateway } from '#lib/e2b/gateway.js';
import { simulatedDaemon } from '../daemon/setup.js';
import { shared } from '../lifetime.js';
import { makeDirectory } from '../sandbox/agent/setup.js';

export const apiKey = `e2b_${'5a'.repeat(20)}`;
export const withKey = { 'x-api-key': apiKey };

const sharedDaemon = shared(simulatedDaemon);

/** A gateway on the file's simulated daemon, with the SDK pointed at it. `work` is a directory for the guests' files. */
export async function simulatedGateway(more = {}) {
  const daemon = sharedDaemon();
  onTestFinished(async () => {
    const vms = await daemon.client.call('listVms', {});
    await Promise.all(vms.map(({ id }) => daemon.client.call('kill', { vm: id, force: true })));
  });
  const settings = { dir: daemon.dir, apiKey, secret: 'the secret of a test', logLevel: 'trace', ...more };
  const logged: string[] = [];
  const start = (port: number) =>
    startGateway(settings, { host: '127.0.0.1', port }, { write: (line) => logged.push(line) });
  let gateway = await start(0);
  onTestFinished(() => gateway.close());
  const { port } = gateway;
  const url = `${'tls' in more ? 'https' : 'http'}://127.0.0.1:${port}`;
  const env = { E2B_API_URL: url, E2B_SANDBOX_URL: url, E2B_API_KEY: apiKey, E2B_DOMAIN: 'localhost' };
  for (const [name, value] of Object.entries({ ...env, E2B_DEBUG: undefined })) vi.stubEnv(name, value);

  const send = (method: string, path: string, headers = {}, body?: string | Buffer) =>
    request({ host: '127.0.0.1', port, method, path, headers, agent: false }).end(body);
  /** Unlike fetch, it sends any path and any Host as they are. */
  const ask = async (method: string, path: string, headers = {}, body?: unknown) => {
    const isRaw = body === undefined || typeof body === 'string' || Buffer.isBuffer(body);
    const all = isRaw ? headers : { 'content-type': 'application/json', ...headers };
    const [reply] = await once(send(method, path, all, isRaw ? body : JSON.stringify(body)), 'response');
    const text = Buffer.concat(await reply.toArray()).toString();
    const json = reply.headers['content-type']?.includes('/json') ? JSON.parse(text) : undefined;
    return { status: reply.statusCode, headers: reply.headers, text, json };
  };
  return {
    ...{ ...daemon, port, url, env, logged, send, ask },
    work: await makeDirectory(),
    create: (options = {}) => Sandbox.create('image', options),
    async restart() {
      await gateway.close();
      gateway = await start(port);
    },
    /** Starts a command, and gives its reply unread. */
    async startUnread(box: Sandbox, script: string): Promise<IncomingMessage> {
      const headers = { ...guestHeaders(box), 'content-type': 'application/connect+json' };
      const body = envelope({ process: { cmd: 'sh', args: ['-c', script] } });
      const [reply] = await once(send('POST', '/process.Process/Start', headers, body), 'response');
      return reply.on('error', () => {});
    },
    openStreams: async () => streamsIn((await ask('GET', '/metrics', withKey)).text),
  };
}

export function streamsIn(metrics: string): number {
  return Number(/^vmfork_gateway_open_streams (\d+)$/m.exec(metrics)[1]);
}

export function guestHeaders(box: Sandbox): Record<string, string> {
  return { 'e2b-sandbox-id': box.sandboxId, 'x-access-token': box.envdAccessToken };
}

export function envelope(message: object): Buffer {
  const body = Buffer.from(JSON.stringify(message));
  const head = Buffer.alloc(5);
  head.writeUInt32BE(body.length, 1);
  return Buffer.concat([head, body]);
}

/** The simulated guest's loopback is the host's. */
export async function guestServer(onRequest: RequestListener) {
  const server = createServer(onRequest);
  onTestFinished(() => server.close().closeAllConnections());
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return { server, port: (server.address() as AddressInfo).port };
}

export async function makeCertificate(): Promise<{ cert: string; key: string; path: string }> {
  const dir = await makeDirectory();
  const [path, keyPath] = [join(dir, 'cert.pem'), join(dir, 'key.pem')];
  const args = [
    'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=localhost',
    '-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE',
  ];
  execFileSync('openssl', [...args.join(' ').split(' '), '-out', path, '-keyout', keyPath], {
    stdio: 'pipe',
  });
  return { cert: readFileSync(path, 'utf8'), key: readFileSync(keyPath, 'utf8'), path };
}
