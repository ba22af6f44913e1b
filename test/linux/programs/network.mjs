// network.mjs JOB: on the host that network.test.ts made, prints what a guest and its child reach on port 80.
import { createSocket } from 'node:dgram';
import { readlinkSync } from 'node:fs';
import { Host } from 'vmfork';
import { buildImage, Sandbox } from 'vmfork/sandbox';

const { realNamespace, dir, build, answer, targets } = JSON.parse(process.argv[2]);
if (readlinkSync('/proc/self/ns/net') === realNamespace) throw new Error('This is the real network.');

// A name server that gives one address for every name.
const resolver = createSocket('udp4').bind(53, '127.0.0.53').unref();
resolver.on('message', (query, { port, address }) => {
  const questionEnd = query.indexOf(0, 12) + 5;
  const wantsIpv4 = query.readUInt16BE(questionEnd - 4) === 1;
  const header = Buffer.from([query[0], query[1], 0x81, 0x80, 0, 1, 0, Number(wantsIpv4), 0, 0, 0, 0]);
  const record = wantsIpv4 ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, ...answer.split('.').map(Number)] : [];
  resolver.send([header, query.subarray(12, questionEnd), Buffer.from(record)], port, address);
});

const script = `ip -4 -brief address show eth0
  for target; do
    if { exec 3<>"/dev/tcp/$target/80"; } 2>/dev/null; then echo hello >&3; read -r reply <&3; else reply=refused; fi
    echo "$reply"
  done`;

const host = await Host.open({ dir, pool: 0 });
try {
  const network = { ...build.network, dns: ['127.0.0.53'] };
  await buildImage(host, { ...build, name: 'network', memoryMiB: 256, network });
  const parent = await Sandbox.create(host, 'network');
  const { children, strategy } = await parent.fork();
  const guests = [];
  for (const box of [parent, ...children]) {
    const options = { timeoutMs: build.requestTimeoutMs };
    const { stdout } = await box.commands.run(['bash', '-c', script, 'bash', ...targets], options);
    const [link, ...replies] = stdout.trimEnd().split('\n');
    guests.push({
      address: link.split(/ +/)[2],
      replies,
      namespace: readlinkSync(`/proc/${box.pid}/ns/net`),
    });
  }
  console.log(JSON.stringify({ strategy, guests }));
} finally {
  await host.close();
}
