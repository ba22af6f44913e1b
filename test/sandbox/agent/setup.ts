import { spawn } from 'node:child_process';
import { createCipheriv, createHash } from 'node:crypto';
import { once } from 'node:events';
import { chmod, mkdir, mkdtemp, realpath, rm, writeFile } from 'node:fs/promises';
import { connect, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished } from 'vitest';
import { programPath } from '#lib/base/programs.js';
import { encodeFrame, FrameReader } from '#lib/sandbox/agent/frames.js';
import { AgentClient, Commands, dialUnixSocket, Files, Pty } from '#lib/sandbox/agent/index.js';
import { Reply, replyLimits } from '#lib/sandbox/agent/protocol.js';
import { atEnd } from '../../lifetime.js';

export const isRoot = process.getuid() === 0;
export const awkwardNames = ['a b', `"q" 'q'`, 'line\nbreak', '-rf', '$(id) `id` *', 'back\\slash', 'ünï 🙂'];

export const eventually = (read) => expect.poll(read, { timeout: 60_000, interval: 10 });
export const digest = (bytes) => createHash('sha256').update(bytes).digest('hex');
export const failure = (promise) =>
  promise.then(
    () => expect.unreachable('It should have failed.'),
    (error) => error,
  );

export function seededBytes(seed, length) {
  const key = createHash('md5').update(String(seed)).digest();
  return createCipheriv('aes-128-ctr', key, Buffer.alloc(16)).update(Buffer.alloc(length));
}

export async function makeDirectory() {
  const dir = await realpath(await mkdtemp(join(tmpdir(), 'vmfork-agent-')));
  atEnd(() => rm(dir, { recursive: true, force: true }));
  await chmod(dir, 0o755);
  return dir;
}

export function clientFor(socket, options = {}) {
  const client = new AgentClient({ dial: dialUnixSocket(socket), ...options });
  onTestFinished(() => client.close());
  return { client, commands: new Commands(client), files: new Files(client), pty: new Pty(client) };
}

/** The real agent as a host process. Its /etc is under `root`, and its commands start in `work`. */
export async function startAgent(options = {}, image = {}) {
  const root = await makeDirectory();
  const [work, socket] = [join(root, 'work'), join(root, 'agent.sock')];
  await mkdir(work);
  await mkdir(join(root, 'etc/vmfork'), { recursive: true });
  await writeFile(join(root, 'etc/vmfork/image.json'), JSON.stringify({ workdir: work, ...image }));
  const agent = spawn(programPath('vmfork-agent'), ['--listen', socket, '--root', root]);
  const exited = once(agent, 'exit');
  onTestFinished(async () => {
    agent.kill();
    expect(await exited).toEqual([0, null]);
  });
  expect(String(await once(agent.stderr, 'data'))).toBe('vmfork-agent ready\n');
  agent.stderr.on('data', (complaint) => process.stderr.write(complaint));
  return { root, work, socket, agent, ...clientFor(socket, options) };
}

/** Listens on a Unix socket, or on a free loopback port for `{ port: 0 }`, until the test ends. */
export async function serve(onConnection, where) {
  const sockets = new Set();
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    sockets.add(socket.on('error', () => {}));
    onConnection(socket);
  });
  atEnd(() => {
    for (const socket of sockets) socket.destroy();
    server.close();
  });
  const address = where ? { host: '127.0.0.1', ...where } : join(await makeDirectory(), 'server.sock');
  await once(server.listen(address), 'listening');
  return server.address();
}

/** Sends until the peer has stopped reading. */
export async function sendUntilHeld(socket) {
  const sendMore = () => new Promise((resolve) => socket.write(Buffer.alloc(2 ** 20), () => resolve(true)));
  while (await Promise.race([sendMore(), sleep(1000, false)]));
}

/** Gives a function from the next bytes of a stream to the frames that they complete. */
export function headerReader() {
  const frames = new FrameReader(replyLimits);
  return (chunk) => Array.from(frames.push(chunk), (frame) => new Reply(frame));
}

/** `answer` gives the fields and body of each reply, or nothing, and `greet` does that for the greeting. */
export async function fakeGuest(answer, options, greet = () => [{}]) {
  const path = await serve((socket) => {
    const read = headerReader();
    socket.on('data', (chunk) => {
      for (const request of read(chunk)) {
        const id = request.integer('id');
        const reply = id === 0 ? greet(request) : answer(request.text('op'), socket, request);
        if (reply) socket.write(encodeFrame({ id, ...reply[0] }, reply[1]));
      }
    });
  });
  return clientFor(path, options);
}

/** Cuts each connection after a seeded number of bytes in either direction, up to each of `limits` in turn. */
export async function cuttingProxy(target, seed, limits) {
  const proxy = { cuts: 0, limits };
  let connections = 0;
  proxy.socket = await serve((host) => {
    const random = seededBytes(`${seed} ${connections++}`, 4).readUInt32BE();
    let budget = 1 + (random % proxy.limits[connections % proxy.limits.length]);
    const guest = connect(target).on('error', () => {});
    const relay = (from, to) => {
      from.on('end', () => to.end());
      from.on('close', () => to.end());
      from.on('data', (chunk) => {
        if (budget <= 0) return;
        to.write(chunk.subarray(0, budget));
        budget -= chunk.length;
        if (budget > 0) return;
        proxy.cuts++;
        // The guest's side is left open half of the time, as if it had not yet seen the reset.
        host.end();
        if (proxy.cuts % 2 === 0) guest.end();
        else host.removeAllListeners('end').removeAllListeners('close');
      });
    };
    relay(host, guest);
    relay(guest, host);
  });
  return proxy;
}
