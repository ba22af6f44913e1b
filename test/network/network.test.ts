import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import packets from 'dns-packet';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { guestNetwork, type NetworkOptions } from '#lib/network/index.js';
import { hostAddress, Lab, NetNamespace, type Owner, patiently, skip, titled } from './lab/lab.js';

const publicAddresses = ['203.0.113.1', '203.0.113.2'];
const privateAddresses = ['10.1.0.1', '10.1.0.2', '172.16.0.1', '192.168.0.1', '100.64.0.1', '169.254.200.1'];
const reached = `internet ${hostAddress}`;
const fromHost = expect.stringMatching(/^host /);
const dns = `${guestNetwork.dns}:53`;

describe.skipIf(skip)(titled('what a guest reaches'), () => {
  let lab: Lab;
  let owner: Owner;
  let received: string[];
  const boot = async (options: NetworkOptions, by = owner) => lab.guest(await by.call('create', options));

  beforeAll(async () => {
    const addresses = [...publicAddresses, ...privateAddresses];
    lab = await Lab.open(addresses);
    const endpoints = addresses.flatMap((address) => [`${address}:80`, `${address}:81`]);
    received = await lab.internet.serve('internet', ...endpoints);
    await lab.internet.serveNames('10.1.0.2', { 'private.test': ['203.0.113.1'] });
    await lab.host.serve('host', '0.0.0.0:80', '0.0.0.0:81');
    await lab.host.serveNames('127.0.0.53', { 'loopback.test': ['203.0.113.1'] });
    owner = lab.owner();
  });
  afterAll(() => lab[Symbol.asyncDispose]());

  test('by default the internet through NAT, and neither private ranges nor the host', async () => {
    const guest = await boot({});
    await lab.host.sh('ip address add 192.0.2.9 dev lo');
    const closed = [...privateAddresses, hostAddress, '192.0.2.9', guestNetwork.gateway];
    await guest.expectAnswers({
      'tcp 203.0.113.1:80': reached,
      'udp 203.0.113.1:80': reached,
      'udp 10.1.0.1:80': 'refused',
      [`udp ${hostAddress}:80`]: 'refused',
      ...Object.fromEntries(closed.map((address) => [`tcp ${address}:80`, 'refused'])),
    });
    const fromTheHost = await lab.host.ask(...privateAddresses.map((address) => `tcp ${address}:80`));
    expect(fromTheHost).toEqual(privateAddresses.map(() => reached));
  });

  test('a port that the host forwards elsewhere counts as the host', async () => {
    await lab.host.run(
      'nft',
      `add table ip published { chain c { type nat hook prerouting priority -100; ip daddr ${hostAddress} tcp dport 8080 dnat to 10.1.0.1:80; }; }`,
    );
    const request = `tcp ${hostAddress}:8080`;
    expect(await (await boot({})).ask(request)).toEqual(['refused']);
    expect(await (await boot({ allow: [hostAddress] })).ask(request)).toEqual([reached]);
  });

  test('the longest prefix decides, then a port, then deny', async () => {
    const guest = await boot({
      allow: ['10.0.0.0/8', '203.0.113.1', '203.0.113.2:81', '172.16.0.1'],
      deny: ['0.0.0.0/0', '10.1.0.2', '203.0.113.1:81', '172.16.0.1'],
    });
    await guest.expectAnswers({
      'tcp 10.1.0.1:80': reached,
      'tcp 10.1.0.2:80': 'refused',
      'tcp 203.0.113.1:80': reached,
      'tcp 203.0.113.1:81': 'refused',
      'tcp 203.0.113.2:80': 'refused',
      'tcp 203.0.113.2:81': reached,
      'udp 203.0.113.2:81': reached,
      'tcp 172.16.0.1:80': 'refused',
    });
  });

  test('only an entry for its exact address opens the host', async () => {
    await (await boot({ allow: ['0.0.0.0/0', '198.51.100.0/24'] })).expectAnswers({
      [`tcp ${hostAddress}:80`]: 'refused',
      'tcp 10.1.0.1:80': 'refused',
    });
    await (await boot({ allow: [`${hostAddress}:81`] })).expectAnswers({
      [`tcp ${hostAddress}:80`]: 'refused',
      [`tcp ${hostAddress}:81`]: fromHost,
    });
  });

  test('no sibling, even with link-local addresses allowed', async () => {
    const namespace = await owner.call('create', {});
    await (await lab.guest(namespace)).serve('sibling', '0.0.0.0:80');
    const addresses =
      (await new NetNamespace(lab, namespace).sh('ip -4 address show uplink')).match(/169[\d.]+/g) ?? [];
    expect(addresses).toHaveLength(3);
    await (await boot({ allow: ['169.254.0.0/16'] })).expectAnswers({
      'tcp 169.254.200.1:80': reached,
      ...Object.fromEntries(addresses.map((address) => [`tcp ${address}:80`, 'refused'])),
    });
  });

  test('nothing under a forged source, and nothing over IPv6', async () => {
    const namespace = await owner.call('create', {});
    const guest = await lab.guest(namespace);
    await guest.sh('ip address add 192.0.2.77 dev eth0');
    await guest.ask('send 203.0.113.2:80 192.0.2.77', `send 203.0.113.2:80 ${guestNetwork.address}`);
    await expect.poll(() => received, patiently).toContain(`send 203.0.113.2:80 ${guestNetwork.address}`);
    expect(received).not.toContain('send 203.0.113.2:80 192.0.2.77');
    expect(await new NetNamespace(lab, namespace).sh('ip -6 address; ip -6 route')).toBe('');
  });

  test("DNS through the host's resolver on loopback, though its address is closed", async () => {
    await (await boot({ deny: ['127.0.0.0/8'] })).expectAnswers({
      'tcp loopback.test:80': reached,
      'tcp over-tcp.loopback.test:80': reached,
      'tcp private.test:80': 'no such name',
    });
  });

  test('DNS through a private resolver after a dead one, which opens nothing else', async () => {
    const guest = await boot({}, lab.owner({ nameServers: ['127.0.0.99', '10.1.0.2'] }));
    await guest.expectAnswers({
      'tcp private.test:80': reached,
      'tcp over-tcp.private.test:80': reached,
      'tcp 10.1.0.2:53': 'refused',
    });
  });

  test('DNS through chosen servers, or none', async () => {
    await (await boot({ dns: ['10.1.0.2'] })).expectAnswers({ 'tcp private.test:80': reached });
    await (await boot({ dns: ['127.0.0.99'] })).expectAnswers({ 'tcp private.test:80': 'no lookup' });
    await (await boot({ dns: [] })).expectAnswers({ [`udp ${dns}`]: 'refused', [`tcp ${dns}`]: 'refused' });
  });

  test("the same after the host's firewall is flushed", async () => {
    const guest = await boot({});
    await lab.host.sh('nft flush ruleset');
    await guest.expectAnswers({ 'tcp 203.0.113.1:80': reached, [`tcp ${hostAddress}:80`]: 'refused' });
  });

  test('the tap has its owner, and the same MAC everywhere', async () => {
    const describeTap = async () => {
      const namespace = await owner.call('create', {}, { tapOwner: { uid: 61234, gid: 61235 } });
      return JSON.parse(
        await new NetNamespace(lab, namespace).sh(`ip -json -details link show ${guestNetwork.tap}`),
      )[0];
    };
    const [first, second] = await Promise.all([describeTap(), describeTap()]);
    expect(first.linkinfo.info_data).toMatchObject({ user: 61234, group: 61235 });
    expect(first.flags).toContain('UP');
    expect(first.address).toBe(second.address);
  });
});

describe.skipIf(skip)(titled('the life of a network'), () => {
  const openLab = async () => {
    const lab = await Lab.open(['203.0.113.1']);
    onTestFinished(() => lab[Symbol.asyncDispose]());
    return lab;
  };

  test('two processes make links side by side, and closing removes them', async () => {
    const lab = await openLab();
    const [first, second] = [lab.owner(), lab.owner()];
    const [one] = await Promise.all([first, second, first, second].map((owner) => owner.call('create', {})));
    expect(new Set(await lab.traces()).size).toBe(6);
    await first.call('closeOne', one);
    await first.call('closeOne', one);
    expect(await lab.traces()).toHaveLength(5);
    await first.call('close');
    expect(await lab.traces()).toHaveLength(3);
    await expect(first.call('create', {})).rejects.toMatchObject({ code: 'CLOSED' });

    const late = expect(second.call('create', {})).rejects.toMatchObject({ code: 'CLOSED' });
    await second.call('close');
    await late;
    expect(await lab.traces()).toEqual([]);
  });

  test('a link name that another process takes first is left to it', async () => {
    const lab = await openLab();
    const ipScript = `batch=$(cat)
      if mkdir "$0.once" 2> /dev/null; then ip link add "$(echo "$batch" | grep -om1 'vmfork[0-9]*')" type veth; fi
      echo "$batch" | ip "$@"`;
    const owner = lab.owner({ ipScript });
    await owner.call('create', {});
    expect(await lab.host.sh('ip -brief -4 address')).toMatch(/^vmfork\d+/m);
    await owner.call('close');
    expect(new Set(await lab.traces()).size).toBe(1);
  });

  test('queries to a silent resolver hold a bounded number of sockets', async () => {
    const lab = await openLab();
    await lab.internet.sh(
      `nft 'add table ip mute { chain c { type filter hook input priority 0; policy drop; }; }'`,
    );
    const owner = lab.owner({ nameServers: new Array(60).fill('203.0.113.1') });
    const namespace = await owner.call('create', {});
    const guest = await lab.guest(namespace);
    const waiting = async () => (await lab.host.sh('ss -Hun dst 203.0.113.1')).split('\n').length - 1;
    const query = packets.encode({ questions: [{ name: 'silent.test', type: 'A' }] }).toString('hex');
    const send = `socket.socket(type=socket.SOCK_DGRAM).sendto(bytes.fromhex('${query}'), ('${guestNetwork.dns}', 53))`;
    await guest.run('python3', '-c', `import socket\nfor _ in range(200): ${send}`);
    await expect.poll(waiting, patiently).toBe(64);
    await owner.call('closeOne', namespace);
    expect(await waiting()).toBe(0);
  });

  test.each(['is killed', 'has nothing left to do'])('nothing stays when the owner %s', async (ending) => {
    const lab = await openLab();
    const owner = lab.owner();
    await owner.call('create', {});
    expect(await lab.traces()).toHaveLength(2);
    if (ending === 'is killed') owner.child.kill('SIGKILL');
    else owner.child.disconnect();
    await once(owner.child, 'exit');
    await expect.poll(() => lab.traces(), patiently).toEqual([]);
  });

  test('an abort at any moment leaves no link and no descriptor', async () => {
    const lab = await openLab();
    const owner = lab.owner();
    await owner.call('closeOne', await owner.call('create', {}));
    const descriptors = () => readdirSync(`/proc/${owner.child.pid}/fd`).length;
    const before = descriptors();
    for (let abortAfterMs = 1; ; abortAfterMs = Math.ceil(abortAfterMs * 1.5)) {
      const outcome = await owner.call('create', {}, { abortAfterMs }).catch((error) => error);
      if (typeof outcome === 'string') {
        await owner.call('closeOne', outcome);
        break;
      }
      expect(outcome).toMatchObject({ code: 'ABORTED' });
      expect(await lab.traces()).toHaveLength(1);
    }
    await expect.poll(descriptors, patiently).toBe(before);
  });

  test("guests are cut off if the host's rules go, and the next one works", async () => {
    const lab = await openLab();
    await lab.internet.serve('internet', '203.0.113.1:80');
    const owner = lab.owner();
    await owner.call('create', {});
    const { pid } = owner.child;
    process.kill(Number(readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8')) || Number.NaN, 'SIGKILL');
    await expect.poll(() => lab.traces(), patiently).toEqual([]);
    const guest = await lab.guest(await owner.call('create', {}));
    expect(await guest.ask('tcp 203.0.113.1:80')).toEqual([reached]);
  });

  test('forwarding that is off and a dropping firewall are reported with commands that work', async () => {
    const lab = await openLab();
    await lab.internet.serve('internet', '203.0.113.1:80');
    await lab.host.serveNames('127.0.0.53', { 'service.test': ['203.0.113.1'] });
    await lab.host.sh(`echo 0 > /proc/sys/net/ipv4/ip_forward
      nft 'add table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }'
      nft 'add chain inet wall in { type filter hook input priority 0; policy drop; iifname lo accept; }'
      if command -v iptables-nft; then iptables -P FORWARD DROP; fi`);
    const owner = lab.owner();
    for (const cause of [/forwarding, which is off/, /firewall drops/]) {
      const error = await owner.call('create', {}).catch((reason) => reason);
      expect(error).toMatchObject({ code: 'UNSUPPORTED', message: expect.stringMatching(cause) });
      expect(await lab.traces()).toEqual([]);
      await lab.host.sh(error.commands.join('\n'));
    }
    const guest = await lab.guest(await owner.call('create', {}));
    expect(await guest.ask('tcp service.test:80')).toEqual([reached]);
  });

  test('a firewall that ends in a rejection is reported with commands that work', async () => {
    const lab = await openLab();
    await lab.internet.serve('internet', '203.0.113.1:80');
    await lab.host.sh(`nft 'add table inet wall { chain through { type filter hook forward priority 0; }; }'
      nft add rule inet wall through tcp dport 25 reject`);
    const owner = lab.owner();
    await owner.call('create', {});
    await lab.host.sh(`nft add rule inet wall through counter reject with icmpx admin-prohibited
      if command -v iptables-nft; then iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited; fi`);
    const second = lab.owner();
    const error = await second.call('create', {}).catch((reason) => reason);
    expect(error).toMatchObject({ code: 'UNSUPPORTED', message: expect.stringContaining('firewall drops') });
    await lab.host.sh(error.commands.join('\n'));
    const guest = await lab.guest(await second.call('create', {}));
    expect(await guest.ask('tcp 203.0.113.1:80')).toEqual([reached]);
  });

  test("firewalld's table is opened through firewalld", async () => {
    const lab = await openLab();
    await lab.host.sh(`nft add table inet firewalld
      nft add chain inet firewalld filter_FWD_trusted
      for hook in input forward; do
        nft "add chain inet firewalld $hook { type filter hook $hook priority 10; }"
        nft add rule inet firewalld $hook reject with icmpx admin-prohibited
      done`);
    const trust = '--zone=trusted --add-interface=vmfork+';
    const owner = lab.owner();
    await expect(owner.call('create', {})).rejects.toMatchObject({
      commands: [`firewall-cmd ${trust}`, `firewall-cmd --permanent ${trust}`],
    });
    await lab.host.sh(`nft 'insert rule inet firewalld forward iifname "vmfork*" goto filter_FWD_trusted'`);
    await owner.call('create', {});
  });

  test('a missing privilege or program is named', async () => {
    const lab = await openLab();
    await expect(lab.owner({ uid: '65534' }).call('create', {})).rejects.toMatchObject({
      code: 'PERMISSION_DENIED',
      message: expect.stringContaining('Run as root'),
    });
    await expect(lab.owner({ hide: 'nft' }).call('create', {})).rejects.toMatchObject({
      code: 'TOOL_MISSING',
      debianPackage: 'nftables',
    });
  });
});
