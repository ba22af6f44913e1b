import type { Socket } from 'node:net';
import { basename } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { checkInteger, checkText, outOfRange } from '../../base/arguments.js';
import { hasCode } from '../../base/errors.js';
import { connectUnix } from '../../base/unix-socket.js';
import { protocolError } from './protocol.js';

/** Opens a connection to the agent. It gives up when the signal fires. */
export type Dial = (signal: AbortSignal) => Promise<Socket>;

/** A function is asked at each attempt, since a rollback moves the socket. */
export type SocketPath = string | (() => string);

export const agentPort = 1024;
const maxNameBytes = 80;
const maxGreetingBytes = 32;
const maxRetryDelayMs = 50;

/** For an agent that runs as a host process. */
export function dialUnixSocket(path: SocketPath): Dial {
  return (signal) => open(path, signal);
}

/** For Firecracker's vsock socket. It tries until the guest listens, as after a boot or a restore. */
export function dialVsock(path: SocketPath, port: number = agentPort): Dial {
  checkInteger('port', port, 1, 2 ** 32 - 2);
  return async (signal) => {
    for (let delayMs = 1; ; delayMs = Math.min(2 * delayMs, maxRetryDelayMs)) {
      try {
        return await open(path, signal, (socket) => requestPort(socket, port));
      } catch (error) {
        if (!hasCode(error, 'ENOENT', 'ECONNREFUSED', 'ECONNRESET', 'EPIPE', 'EAGAIN')) throw error;
      }
      await setTimeout(delayMs, undefined, { signal });
    }
  };
}

async function open(
  where: SocketPath,
  signal: AbortSignal,
  prepare?: (socket: Socket) => Promise<void>,
): Promise<Socket> {
  const path = checkText('path', typeof where === 'function' ? where() : where);
  // Only a directory can be shortened, and Node would connect to whatever the first bytes name.
  if (Buffer.byteLength(basename(path)) > maxNameBytes) {
    throw outOfRange('path', `a socket whose own name has at most ${maxNameBytes} bytes`, path);
  }
  signal.throwIfAborted();
  const socket = await connectUnix(path);
  const abort = (): void => void socket.destroy();
  signal.addEventListener('abort', abort);
  try {
    signal.throwIfAborted();
    await prepare?.(socket);
    return socket;
  } catch (error) {
    socket.destroy();
    throw error;
  } finally {
    signal.removeEventListener('abort', abort);
  }
}

/** The agent never speaks first, so nothing may follow Firecracker's line. */
function requestPort(socket: Socket, port: number): Promise<void> {
  return new Promise((resolve, reject) => {
    let greeting = '';
    const refused = (): void => reject(Object.assign(new Error('refused'), { code: 'ECONNREFUSED' }));
    const receive = (chunk: Buffer): void => {
      greeting += chunk.toString('latin1');
      if (!greeting.includes('\n') && greeting.length < maxGreetingBytes) return;
      socket.off('data', receive).off('close', refused).pause();
      if (/^OK \d+\n$/.test(greeting)) resolve();
      else reject(protocolError('its vsock did not answer CONNECT with OK alone'));
    };
    socket.on('data', receive).on('error', reject).on('close', refused).write(`CONNECT ${port}\n`);
  });
}
