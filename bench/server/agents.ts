// Sandboxes without Linux: each simulated VM's vsock leads to a real agent of its own, which is a host process.
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, writeFile } from 'node:fs/promises';
import { connect, createServer, type Socket } from 'node:net';
import { join } from 'node:path';
import { simulator } from 'vmfork/testing';
import { programPath } from '#lib/base/programs.js';
import { type Lab, scratch } from '../lab.js';

export async function hostAgents(lab: Lab): Promise<{ firecracker: string } & AsyncDisposable> {
  const dir = await scratch(lab.diskDir);
  const processes: ChildProcess[] = [];
  const sockets = new Map<number, Promise<string>>();

  async function start(pid: number): Promise<string> {
    const root = join(dir.path, `${pid}`);
    const socket = join(root, 'socket');
    await writeRoot(root);
    const agent = spawn(programPath('vmfork-agent'), ['--listen', socket, '--root', root], {
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    processes.push(agent);
    await once(agent.stderr, 'data');
    return socket;
  }

  // The simulator begins each connection with a line that holds its process id.
  async function relay(vsock: Socket, first: Buffer): Promise<void> {
    const end = first.indexOf('\n');
    const pid = Number(first.subarray(0, end));
    vsock.pause().unshift(first.subarray(end + 1));
    if (!sockets.has(pid)) sockets.set(pid, start(pid));
    const agent = connect((await sockets.get(pid)) as string).on('error', () => vsock.destroy());
    vsock.on('close', () => agent.destroy());
    vsock.pipe(agent).pipe(vsock);
  }

  const server = createServer({ allowHalfOpen: true }, (vsock) => {
    vsock.on('error', () => vsock.destroy()).once('data', (first) => relay(vsock, first));
  });
  const address = join(dir.path, 'vsock');
  await once(server.listen(address), 'listening');
  const firecracker = join(dir.path, 'firecracker');
  const script = `#!/bin/sh\nVMFORK_SIMULATOR_VSOCK='${address}' exec '${simulator}' "$@"\n`;
  await writeFile(firecracker, script, { mode: 0o755 });
  return {
    firecracker,
    [Symbol.asyncDispose]: async () => {
      server.close();
      await Promise.all(processes.map((agent) => agent.kill() && once(agent, 'exit')));
      await dir[Symbol.asyncDispose]();
    },
  };
}

/** E2B's SDK runs a login shell, so the account gets a home without a profile. */
async function writeRoot(root: string): Promise<void> {
  await mkdir(join(root, 'etc/vmfork'), { recursive: true });
  await writeFile(join(root, 'etc/vmfork/image.json'), JSON.stringify({ workdir: root }));
  const ids = `${process.getuid?.()}:${process.getgid?.()}`;
  await writeFile(join(root, 'etc/passwd'), `user:x:${ids}::${root}:/bin/sh\n`);
}
