import { once } from 'node:events';
import { mkdir, symlink } from 'node:fs/promises';
import { connect } from 'node:net';
import { join } from 'node:path';
import { buffer, text } from 'node:stream/consumers';
import { expect, onTestFinished, test, vi } from 'vitest';
import { dialVsock, PortForwarder } from '#lib/sandbox/agent/index.js';
import { clientFor, digest, eventually, seededBytes, sendUntilHeld, serve, startAgent } from './setup.js';

function connectTo(address) {
  const [host, port] = address.split(':');
  const socket = connect({ host, port: Number(port), allowHalfOpen: true }).on('error', () => {});
  onTestFinished(() => socket.destroy());
  return socket;
}

function forwarderFor(client) {
  const forwarder = new PortForwarder(client);
  onTestFinished(() => forwarder.close());
  return forwarder;
}

test('getHost forwards both ways, with half-closes, across a capture', async () => {
  const { client } = await startAgent();
  const answerAtEnd = (peer) => {
    const parts = [];
    peer.on('data', (part) => parts.push(part)).on('end', () => peer.end(Buffer.concat(parts)));
  };
  const { port } = await serve(answerAtEnd, { port: 0 });
  const forwarder = forwarderFor(client);
  const [address, again] = await Promise.all([forwarder.getHost(port), forwarder.getHost(port)]);
  expect(again).toBe(address);
  const sent = [1, 2, 3].map((seed) => seededBytes(seed, 2_000_000));
  const sockets = sent.map((bytes) => connectTo(address).end(bytes));
  sockets[0].once('readable', () => [client.interrupt(), client.resume()]);
  expect((await Promise.all(sockets.map((socket) => buffer(socket)))).map(digest)).toEqual(sent.map(digest));
});

test('a port that nobody listens on is refused', async () => {
  const { client } = await startAgent();
  // The near end of a connection holds a port that no other program can be listening on.
  const holder = connectTo(`127.0.0.1:${(await serve(() => {}, { port: 0 })).port}`);
  await once(holder, 'connect');
  await expect(client.connectPort(holder.localPort)).rejects.toMatchObject({ systemCode: 'ECONNREFUSED' });
  expect(await text(connectTo(await forwarderFor(client).getHost(holder.localPort)))).toBe('');
  await expect(client.connectPort(0)).rejects.toThrow(RangeError);
});

test("connections end with the forwarder, and a child does not keep its parent's", async () => {
  const { client, socket } = await startAgent();
  let open = 0;
  const count = (peer) => {
    open++;
    peer.resume().on('end', () => open--);
  };
  const { port } = await serve(count, { port: 0 });
  const forwarder = forwarderFor(client);
  connectTo(await forwarder.getHost(port));
  (await client.connectPort(port)).on('error', () => {});
  await eventually(() => open).toBe(2);
  await forwarder.close();
  await eventually(() => open).toBe(1);
  await expect(forwarder.getHost(port)).rejects.toMatchObject({ code: 'CLOSED' });
  client.interrupt();
  await clientFor(socket).client.ping();
  await eventually(() => open).toBe(0);
});

test('a client that dies while the guest holds its bytes back loses its tunnel', async () => {
  const { client } = await startAgent();
  const opening = vi.spyOn(client, 'connectPort');
  const { port } = await serve(() => {}, { port: 0 });
  const socket = connectTo(await forwarderFor(client).getHost(port));
  await sendUntilHeld(socket);
  const tunnel = await opening.mock.results[0].value;
  expect(tunnel.destroyed).toBe(false);

  socket.resetAndDestroy();
  await eventually(() => tunnel.destroyed).toBe(true);
});

test('dialVsock asks again until the port is accepted', async () => {
  const { socket } = await startAgent();
  const lines = [];
  const firecracker = await serve(async (host) => {
    if (lines.push(String(await once(host, 'data'))) < 4) return host.destroy();
    host.write('OK 10', () => host.write('73741824\n'));
    host.pipe(connect(socket).on('error', () => {})).pipe(host);
  });
  let attempts = 0;
  const dial = dialVsock(() => (attempts++ === 0 ? `${firecracker}.not-yet` : firecracker));
  expect((await clientFor('', { dial }).commands.run('echo hi')).stdout).toBe('hi\n');
  expect(lines).toEqual(Array(4).fill('CONNECT 1024\n'));
});

test('dialVsock gives up in time, and refuses nonsense', async () => {
  const ping = (path, requestTimeoutMs) =>
    clientFor('', { dial: dialVsock(path), requestTimeoutMs }).client.ping();
  await expect(ping(await serve((host) => host.destroy()), 50)).rejects.toMatchObject({ code: 'TIMEOUT' });
  const babbling = await serve((host) => host.write('x'.repeat(100)));
  await expect(ping(babbling)).rejects.toMatchObject({ code: 'GUEST_PROTOCOL' });
  await expect(ping(`${babbling}${'x'.repeat(108)}`)).rejects.toThrow(RangeError);
});

test("a socket is reached at a path as long as a jail's", async () => {
  const { root, socket } = await startAgent();
  const deep = join(root, 'd'.repeat(200));
  await mkdir(deep);
  await symlink(socket, join(deep, 'v.sock'));
  expect(await clientFor(join(deep, 'v.sock')).files.exists(deep)).toBe(true);
});
