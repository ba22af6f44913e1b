import { readFile } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { unless, VmforkError } from '../base/errors.js';
import { ended } from '../base/waiting.js';

/** The kernel lists its sockets page by page, and can skip one while others come and go. */
const attempts = 3;
let lastReading: Promise<unknown> = Promise.resolve();
let nextReading: Promise<string> | undefined;

/** Refuses a connection over IPv4 loopback that neither this user nor root has opened. */
export async function checkPeerIsOwner(socket: Socket): Promise<void> {
  const user = await peerUser(socket);
  if (user === 0 || user === process.geteuid?.()) return;
  const whose = user === undefined ? 'had closed before its user was known' : `is user ${user}'s`;
  throw new VmforkError('PERMISSION_DENIED', `A connection was refused, since it ${whose}.`, { user });
}

/** Who opened the other end. Nobody, once that end is closed. */
async function peerUser({
  remoteAddress,
  remotePort,
  localAddress,
  localPort,
}: Socket): Promise<number | undefined> {
  if (!remoteAddress || !remotePort || !localAddress || !localPort) return undefined;
  const ends = `${endPattern(remoteAddress, remotePort)} ${endPattern(localAddress, localPort)}`;
  // The state, three pairs of counters, the user, a time-out, and an inode that is 0 without an owner.
  const row = new RegExp(`: ${ends} \\w+ \\S+ \\S+ \\w+ +(\\d+) +\\S+ (\\d+)`);
  for (let attempt = 0; attempt < attempts; attempt++) {
    const [, user, inode] = row.exec(await readSockets()) ?? [];
    if (inode !== undefined) return inode === '0' ? undefined : Number(user);
  }
  return undefined;
}

/** An IPv6 socket has the address mapped. */
function endPattern(address: string, port: number): string {
  const hex = Buffer.from(address.split('.').map(Number)).reverse().toString('hex');
  return `(?:0{16}FFFF0000)?${hex}:${port.toString(16).padStart(4, '0')}`.toUpperCase();
}

/** Connections that arrive during one reading share the next. */
function readSockets(): Promise<string> {
  nextReading ??= ended(lastReading).then(async () => {
    nextReading = undefined;
    const tables = ['tcp', 'tcp6'].map((name) =>
      readFile(`/proc/self/net/${name}`, 'latin1').catch(unless('ENOENT')),
    );
    return (await Promise.all(tables)).join('');
  });
  lastReading = nextReading;
  return nextReading;
}
