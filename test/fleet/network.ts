// Network namespaces on a switch of their own. This process has one port on it, and no route leads further.
import { execFile, spawn } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { promisify } from 'node:util';
import { atEnd } from '../lifetime.js';

const env = { PATH: `/usr/sbin:/usr/bin:/sbin:/bin:${process.env.PATH}` };

/** It lasts as long as its holder, whose input ends with this process. */
async function newNamespace(): Promise<number> {
  const holder = spawn('unshare', ['--net', 'sh', '-c', 'ip link set lo up && echo && exec cat'], { env });
  atEnd(() => holder.kill('SIGKILL'));
  await once(holder.stdout, 'data');
  return holder.pid;
}

function sh(pid: number, script: string): Promise<unknown> {
  return promisify(execFile)('nsenter', [`--net=/proc/${pid}/ns/net`, 'sh', '-ec', script], { env });
}

export async function makeNetwork(count: number) {
  // The range that is set aside for tests of networks.
  const subnet = `198.19.${randomInt(256)}`;
  const hub = await newNamespace();
  await sh(hub, 'ip link add switch type bridge; ip link set switch up');
  const plug = async (pid: number, number: number) => {
    const [address, port, link] = [`${subnet}.${number}`, `port${number}`, `vf${hub}x${number}`];
    await sh(
      hub,
      `ip link add ${port} type veth peer name ${link} netns ${pid}; ip link set ${port} master switch up`,
    );
    await sh(pid, `ip address add ${address}/24 dev ${link}; ip link set ${link} up`);
    return {
      address,
      /** The start of a command line that runs in it. */
      enter: ['nsenter', `--net=/proc/${pid}/ns/net`],
      /** Its link stays up, so its packets vanish without a word. */
      cut: () => sh(hub, `ip link set ${port} nomaster`),
      mend: () => sh(hub, `ip link set ${port} master switch`),
    };
  };
  const { address } = await plug(process.pid, 1);
  const nodes = [];
  for (let index = 0; index < count; index++) nodes.push(await plug(await newNamespace(), index + 2));
  return { address, nodes };
}
