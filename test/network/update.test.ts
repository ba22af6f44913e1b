import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import packets from 'dns-packet';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { closedNetwork, type NetworkOptions } from '#lib/network/index.js';
import { type Actor, hostAddress, Lab, type Owner, patiently, skip, titled } from './lab/lab.js';

const [one, two] = ['203.0.113.1', '203.0.113.2'];
const reached = `internet ${hostAddress}`;
const only = (...allow: string[]): NetworkOptions => ({ ...closedNetwork, allow });

/** The connections of which the actor has logged the event. */
const logged = ({ lines }: Actor, event: string) =>
  lines.flatMap((line) => (line.endsWith(` ${event}`) ? line.slice(0, -event.length - 1) : [])).sort();
const expectLogged = (actor: Actor, event: string, requests: string[]) =>
  expect.poll(() => logged(actor, event), patiently).toEqual(requests.toSorted());
const expectCarried = async (from: Actor, to: Actor, word: string, requests: string[]) => {
  from.say(word);
  await expectLogged(to, word, requests);
};

describe.skipIf(skip)(titled('rules that change'), () => {
  let lab: Lab;
  let owner: Owner;
  let queries: string[];
  const boot = async (options: NetworkOptions, by = owner) => {
    const namespace = await by.call('create', options);
    const update = (options: unknown, wait = {}) => by.call('update', namespace, options, wait);
    return { namespace, guest: await lab.guest(namespace), update };
  };

  beforeAll(async () => {
    lab = await Lab.open([one, two]);
    await lab.internet.serve('internet', `${one}:80`, `${two}:80`);
    queries = await lab.host.serveNames('127.0.0.53', { 'one.test': [one], 'two.test': [two] });
    await lab.host.serveNames('127.0.0.54', { 'one.test': [two], 'mute.test': [two] });
    owner = lab.owner();
  });
  afterAll(() => lab[Symbol.asyncDispose]());

  test('addresses, names and DNS all close and open again', async () => {
    const { guest, update } = await boot({ dns: [] });
    await guest.expectAnswers({ [`tcp ${one}:80`]: reached, 'tcp one.test:80': 'no lookup' });
    await update(only('one.test'));
    await guest.expectAnswers({ 'tcp one.test:80': reached, [`tcp ${two}:80`]: 'refused' });
    await update(closedNetwork);
    await guest.expectAnswers({ [`tcp ${one}:80`]: 'refused', 'tcp one.test:80': 'no such name' });
    await update({ ...only('one.test'), dns: ['127.0.0.54'] });
    await guest.expectAnswers({ 'tcp one.test:80': reached, [`tcp ${two}:80`]: reached });
    await update({ dns: [] });
    await guest.expectAnswers({ [`tcp ${one}:80`]: reached, 'tcp one.test:80': 'no lookup' });
  });

  test('forbidden connections end, even idle ones, and those allowed by a name from before go on', async () => {
    const kept = [`tcp ${one}:90`, `udp ${one}:90`, `tcp ${two}:91`];
    const [cutTcp, cutUdp] = [[`tcp ${two}:90`, `tcp ${one}:91`], [`udp ${two}:90`]];
    const all = [...kept, ...cutTcp, ...cutUdp];
    const { guest, update } = await boot({});
    await guest.expectAnswers({ 'tcp one.test:80': reached });
    const server = await lab.internet.talk('server', ...all);
    const client = await guest.talk('client', ...all);
    await expectCarried(client, server, 'hello', all);
    await expectCarried(server, client, 'hello', all);

    await update({ deny: ['192.0.2.0/24'] });
    await update(only('one.test:90', `${two}:91`));
    await expectLogged(client, 'ended', cutTcp);
    await expectCarried(server, client, 'after', kept);
    await expectCarried(client, server, 'after', kept);
    await expectLogged(client, 'ended', [...cutTcp, ...cutUdp]);
    expect([logged(client, 'after'), logged(server, 'after')]).toEqual([kept.toSorted(), kept.toSorted()]);
  });

  test('a connection to the host ends with its entry, and one to a public address does not', async () => {
    const [toHost, outward] = [[`tcp ${hostAddress}:92`, `udp ${hostAddress}:92`], [`tcp ${one}:92`]];
    const { guest, update } = await boot({ allow: [hostAddress, one] });
    const host = await lab.host.talk('server', ...toHost);
    const server = await lab.internet.talk('server', ...outward);
    const client = await guest.talk('client', ...toHost, ...outward);
    await expectCarried(client, host, 'hello', toHost);

    await update({});
    await update({ allow: ['0.0.0.0/0'] });
    host.say('after');
    await expectCarried(server, client, 'after', outward);
    await expectCarried(client, server, 'after', outward);
    await expectLogged(client, 'ended', toHost);
    expect([logged(client, 'after'), logged(host, 'after')]).toEqual([outward, []]);
  });

  test('a download in full flow fails, as do many idle connections', async () => {
    const download = `tcp ${one}:93`;
    const idle = Array.from({ length: 100 }, (_, index) => `tcp ${two}:${2000 + index}`);
    const { guest, update } = await boot({});
    const server = await lab.internet.talk('server', download);
    await lab.internet.talk('server', ...idle);
    const client = await guest.talk('client', download, ...idle);
    const flow = setInterval(() => server.say('data'), 1);
    onTestFinished(() => clearInterval(flow));
    await expect.poll(() => client.lines.length, patiently).toBeGreaterThan(5);
    await update(closedNetwork);
    await expectLogged(client, 'ended', [download, ...idle]);
  });

  test('while rules change, what both close stays closed and what both allow stays open', async () => {
    const [open, closed] = [`tcp ${one}:94`, `udp ${two}:94`];
    const { guest, update } = await boot(only('one.test'));
    await guest.expectAnswers({ 'tcp one.test:80': reached });
    const server = await lab.internet.talk('server', open, closed);
    const client = await guest.talk('client', open, closed);
    const flow = setInterval(() => client.say('data'), 1);
    onTestFinished(() => clearInterval(flow));
    for (let round = 0; round < 4; round++) {
      await update({ deny: [two] });
      await update(only('one.test'));
    }
    clearInterval(flow);
    await expectCarried(client, server, 'last', [open]);
    expect(server.lines.filter((line) => line.startsWith(closed))).toEqual([]);
  });

  test('a query that is under way is judged again, and goes to no further server', async () => {
    const { guest, update } = await boot({ dns: ['127.0.0.53', '127.0.0.54'] });
    const replies = guest.exchange('udp', packets.encode({ questions: [{ name: 'mute.test', type: 'A' }] }));
    await expect.poll(() => queries.join(), patiently).toContain('mute.test');
    await update(closedNetwork);
    expect((await replies).map((reply) => packets.decode(reply))).toMatchObject([{ rcode: 'NXDOMAIN' }]);
  });

  test('calls take turns, and one that fails leaves the old rules', async () => {
    const fault = join(lab.dir, 'fault');
    const nftScript = `if [ -e ${fault} ]; then fault=$(cat ${fault}); rm ${fault}; eval "$fault"; fi; exec nft "$@"`;
    const { guest, update } = await boot({}, lab.owner({ nftScript }));
    await Promise.all([update(closedNetwork), update({}), update(only(two)), update(only('one.test'))]);
    const expected = {
      'tcp one.test:80': reached,
      [`tcp ${two}:80`]: 'refused',
      'tcp two.test:80': 'no such name',
    };
    await guest.expectAnswers(expected);

    await expect(update({ deny: ['two.test'] })).rejects.toThrow('network.deny[0]');
    await expect(update({}, { aborted: true })).rejects.toMatchObject({ code: 'ABORTED' });
    for (const script of ['exit 1', 'nft "$@"; exit 1']) {
      writeFileSync(fault, script);
      await expect(update({})).rejects.toMatchObject({ code: 'TOOL_FAILED' });
      await guest.expectAnswers(expected);
    }
  });

  test('the longest lists load, and a closed namespace takes no more', async () => {
    const { namespace, guest, update } = await boot({});
    const entries = (make: (index: number) => string) =>
      Array.from({ length: 1023 }, (_, at) => make(at + 1));
    await update({
      allow: ['one.test', ...entries((port) => `192.0.2.0/24:${port}`)],
      deny: ['0.0.0.0/0', ...entries((port) => `${two}:${port}`)],
    });
    await guest.expectAnswers({ 'tcp one.test:80': reached, [`tcp ${two}:80`]: 'refused' });
    await owner.call('closeOne', namespace);
    await expect(update({})).rejects.toMatchObject({ code: 'CLOSED' });
  });
});
