// Loaded before an example or its server. It gives each simulated VM the real agent, as a host process in a
// directory of its own. A capture copies that directory, so files fork and roll back, and processes do not.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { Host } from 'vmfork';
import { programPath } from '#lib/base/programs.js';

const stage = process.env.HOME;
const rootOf = (pid) => join(stage, 'guests', String(pid));
const workOf = (pid) => join(rootOf(pid), 'work');
const savedAs = (snapshotId) => join(stage, 'captures', snapshotId);
const copy = (from, to) => existsSync(from) && cpSync(from, to, { recursive: true });

const hosts = [];
const open = Host.open.bind(Host);
Host.open = async (options) => {
  // Idle processes would only cost time.
  const host = await open({ ...options, pool: options?.pool ?? 0 });
  hosts.push(host.on('checkpoint', (vm, snapshot) => copy(workOf(vm.pid), savedAs(snapshot.id))));
  return host;
};

async function startAgent(pid) {
  const [root, workdir] = [rootOf(pid), workOf(pid)];
  for (const dir of [workdir, join(root, 'etc/vmfork')]) mkdirSync(dir, { recursive: true });
  for (const host of hosts) {
    const vm = host.vms.list().find((each) => each.pid === pid);
    const parent = vm && (await host.lineage.get(vm.id)).parent;
    if (parent) copy(savedAs(parent), workdir);
  }
  const env = [`PATH=${process.env.PATH}`, `HOME=${workdir}`];
  writeFileSync(join(root, 'etc/vmfork/image.json'), JSON.stringify({ workdir, env }));
  const socket = join(root, 'agent');
  // It ends by itself with this process.
  const agent = spawn(programPath('vmfork-agent'), ['--listen', socket, '--root', root], {
    stdio: ['ignore', 'ignore', 'pipe'],
  });
  await once(agent.stderr, 'data');
  agent.unref();
  agent.stderr.unref();
  return socket;
}

const agents = new Map();
const server = createServer({ allowHalfOpen: true }, (vsock) => {
  vsock.on('error', () => {});
  vsock.once('data', async (first) => {
    const end = first.indexOf('\n');
    const pid = Number(first.subarray(0, end));
    vsock.pause().unshift(first.subarray(end + 1));
    if (!agents.has(pid)) agents.set(pid, startAgent(pid));
    const agent = connect(await agents.get(pid)).on('error', () => vsock.destroy());
    vsock.on('close', () => agent.destroy());
    vsock.pipe(agent).pipe(vsock);
    for (const socket of [vsock, agent]) socket.unref();
  });
});
server.listen(join(stage, 'vsock')).unref();
