// rollout.mjs JOB: on the host that rollout.test.ts made, builds a Dockerfile, runs an episode, and prints what it saw.
import { createSocket } from 'node:dgram';
import { readlinkSync } from 'node:fs';
import { get } from 'node:http';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { Host } from 'vmfork';
import { buildImage, Sandbox } from 'vmfork/sandbox';

const { realNamespace, dir, build, network, answer, targets } = JSON.parse(process.argv[2]);
if (readlinkSync('/proc/self/ns/net') === realNamespace) throw new Error('This is the real network.');

// A name server that gives one address for every name.
const dns = ['127.0.0.53'];
const resolver = createSocket('udp4').bind(53, dns[0]).unref();
resolver.on('message', (query, { port, address }) => {
  const questionEnd = query.indexOf(0, 12) + 5;
  const wantsIpv4 = query.readUInt16BE(questionEnd - 4) === 1;
  const header = Buffer.from([query[0], query[1], 0x81, 0x80, 0, 1, 0, Number(wantsIpv4), 0, 0, 0, 0]);
  const record = wantsIpv4 ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, ...answer.split('.').map(Number)] : [];
  resolver.send([header, query.subarray(12, questionEnd), Buffer.from(record)], port, address);
});

const patient = { timeoutMs: build.requestTimeoutMs };
const sh = async (box, script) => (await box.commands.run(script, patient)).stdout.trimEnd();
const reach = async (box, names) =>
  (
    await sh(
      box,
      `for to in ${names.join(' ')}; do echo "$(echo hello | nc $to 80 2>/dev/null || echo refused)"; done`,
    )
  ).split('\n');

async function fetchPage(box) {
  const url = `http://${await box.getHost(80)}/`;
  return new Promise((resolve, reject) =>
    get(url, { agent: false }, (reply) => resolve(text(reply))).on('error', reject),
  );
}

const host = await Host.open({ dir, pool: 0 });
try {
  const seen = { output: '' };
  const image = await buildImage(host, { ...build, onOutput: (printed) => (seen.output += printed) });
  const machine = { memoryMiB: 224, network: { ...network, dns } };
  const box = await Sandbox.create(host, image.name, machine);
  const variant = () => host.snapshots.list().then((all) => all.find(({ name }) => name.startsWith('task@')));
  const first = await variant();
  await (await Sandbox.create(host, image.name, machine)).kill();
  seen.variant = {
    name: first.name,
    isReused: first.id === (await variant()).id,
    memoryMiB: box.vm.memoryMiB,
  };

  seen.files = await sh(
    box,
    'id -u; id -g; pwd; stat -c "%n %u %a %h" www/index.html /opt/*; ls /old; touch /run/mine',
  );
  seen.service = (await box.commands.list()).find(({ pid }) => pid === box.servicePid)?.args;
  seen.setUp = await reach(box, targets);
  await box.setNetwork({ deny: ['0.0.0.0/0'], allow: ['*.wanted.test:80'], dns });
  seen.episode = await reach(box, [answer, 'www.wanted.test', targets[1]]);

  const shell = await box.pty.create({ cols: 80, rows: 24, onData() {} });
  await box.pty.sendInput(shell.pid, 'n=$((6*7)); : >/tmp/typed\n');
  while (!(await box.files.exists('/tmp/typed'))) await sleep(100);
  const { code, stdout } = await box.commands
    .run('echo partial; sleep 999', { timeoutMs: 4000 })
    .catch((error) => error);
  seen.timedOut = { code, stdout };

  const fork = await box.fork({ count: 2, network: false, limits: { processes: 64 } });
  seen.strategy = fork.strategy;
  seen.children = [];
  for (const child of fork.children) {
    const inherited = await child.pty.connect(shell.pid, { onData() {} });
    await child.pty.sendInput(shell.pid, 'hostname >www/index.html; exit $n\n');
    const { exitCode } = await inherited.wait().catch((error) => error);
    const servesItsName = (await fetchPage(child)) === `${child.id}\n`;
    seen.children.push({ exitCode, servesItsName, replies: await reach(child, [answer, 'www.wanted.test']) });
  }
  const [child] = fork.children;
  await child.rollback(fork.snapshot);
  seen.afterRollback = await reach(child, [answer]);
  seen.parent = { page: await fetchPage(box), replies: await reach(box, ['www.wanted.test']) };
  console.log(JSON.stringify(seen));
} finally {
  await host.close();
}
