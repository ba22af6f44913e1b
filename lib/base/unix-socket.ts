import { open } from 'node:fs/promises';
import { connect, type Socket } from 'node:net';
import { basename, dirname } from 'node:path';

const maxSocketPathBytes = 107;

/** Connects to a Unix socket at a path of any length. It rejects with the system's own error. */
export async function connectUnix(path: string): Promise<Socket> {
  if (Buffer.byteLength(path) <= maxSocketPathBytes) return dial(path);
  const directory = await open(dirname(path), 'r');
  try {
    return await dial(`/proc/self/fd/${directory.fd}/${basename(path)}`);
  } finally {
    await directory.close();
  }
}

function dial(path: string): Promise<Socket> {
  return new Promise((resolve, reject) => {
    const socket = connect({ path }, () => resolve(socket));
    socket.once('error', reject);
  });
}
