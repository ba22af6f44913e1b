import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import packets, { type Packet } from 'dns-packet';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { closedNetwork, type LearntAddresses, type NetworkOptions } from '#lib/network/index.js';
import { hostAddress, Lab, type Owner, patiently, skip, titled } from './lab/lab.js';

const [one, two, three, inside] = ['203.0.113.1', '203.0.113.2', '203.0.113.3', '10.1.0.1'];
const reached = `internet ${hostAddress}`;
const only = (...allow: string[]): NetworkOptions => ({ ...closedNetwork, allow });
const queryFor = (name: string, rest?: Packet) =>
  packets.encode({ id: 7, questions: [{ name, type: 'A' }], ...rest });
const codeOf = (reply: Buffer) => reply.readUInt16BE(2) & 15;
const many = Array.from({ length: 40 }, (_, index) => `n${index}.many.test`);

describe.skipIf(skip)(titled('host names'), () => {
  let lab: Lab;
  let owner: Owner;
  let queries: string[];
  const boot = async (options: NetworkOptions) => lab.guest(await owner.call('create', options));
  const nftRuns = () => readFileSync(join(lab.dir, 'nft-runs'), 'utf8').length;

  beforeAll(async () => {
    lab = await Lab.open([one, two, three, inside]);
    await lab.internet.serve(
      'internet',
      ...[one, two, three, inside].flatMap((at) => [`${at}:80`, `${at}:81`]),
    );
    await lab.host.serve('host', '0.0.0.0:80');
    queries = await lab.host.serveNames('127.0.0.53', {
      'one.test': [one],
      'two.test': [two],
      'a.b.two.test': [two],
      'alias.test': 'edge.test',
      'edge.test': 'three.test',
      'three.test': [three],
      'host.test': [hostAddress],
      'inside.test': [inside],
      ...Object.fromEntries(many.map((name, index) => [name, [`192.0.2.${index}`]])),
    });
    owner = lab.owner({ nftScript: `echo >> ${lab.dir}/nft-runs; exec nft "$@"` });
  });
  afterAll(() => lab[Symbol.asyncDispose]());

  test('a name opens its addresses once it is looked up, in that VM only', async () => {
    const options = only('ONE.test.', '*.two.test:81', 'alias.test');
    await (await boot(options)).expectAnswers({
      [`tcp ${one}:80`]: 'refused',
      'tcp One.Test:80': reached,
      [`udp ${one}:81`]: reached,
      'tcp two.test:81': 'no such name',
      'tcp a.b.two.test:81': reached,
      'udp a.b.two.test:81': reached,
      'tcp a.b.two.test:80': 'refused',
      'tcp three.test:80': 'no such name',
      'tcp alias.test:80': reached,
    });
    await (await boot(options)).expectAnswers({ [`tcp ${one}:80`]: 'refused' });
  });

  test('an answer over TCP opens them too', async () => {
    await (await boot(only('*.alias.test'))).expectAnswers({ 'tcp over-tcp.alias.test:80': reached });
    await expect.poll(() => queries.join(), patiently).toContain('tcp over-tcp.alias.test');
  });

  test('a name opens neither the host, a private range, nor what a narrower deny closes', async () => {
    const guest = await boot({
      allow: ['*', 'one.test:80'],
      deny: ['0.0.0.0/0', '203.0.113.0/31', '0.0.0.0/0:81'],
    });
    await guest.expectAnswers({
      'tcp host.test:80': 'refused',
      'tcp inside.test:80': 'refused',
      'tcp one.test:80': 'refused',
      'tcp two.test:80': reached,
      'tcp two.test:81': 'refused',
    });
    await (await boot(only('inside.test', '10.1.0.0/16'))).expectAnswers({ 'tcp inside.test:80': reached });
  });

  test.each([[closedNetwork], [{ deny: ['0.0.0.0/1', '128.0.0.0/1'], allow: ['one.test'] }]])(
    'under %j no other name leaves',
    async (options) => {
      const guest = await boot(options);
      await guest.expectAnswers({ 'tcp secret.two.test:80': 'no such name', [`udp ${two}:80`]: 'refused' });
      const replies = await guest.exchange('tcp', queryFor('secret.one.test'), queryFor('secretone.test'));
      expect(replies.map(codeOf)).toEqual([3, 3]);
      await guest.expectAnswers({ 'tcp one.test:80': options.allow ? reached : 'no such name' });
      expect(queries.join()).not.toContain('secret');
    },
  );

  test('servers that are given are asked any name, which opens only if it is allowed', async () => {
    const guest = await boot({ ...only('one.test'), dns: ['127.0.0.53'] });
    await guest.expectAnswers({ 'tcp one.test:80': reached, 'tcp two.test:80': 'refused' });
  });

  test.each(['udp', 'tcp'] as const)('nothing rides along with a query over %s', async (protocol) => {
    const guest = await boot(only('*.test'));
    const name = `${protocol}.Rider.TEST`;
    const additionals = [{ name: 'secret.test', type: 'TXT' as const, data: 'secret' }];
    const laden = Buffer.concat([queryFor(name, { flags: 0x70, additionals }), Buffer.from('secret')]);
    const [reply] = await guest.exchange(protocol, laden);
    expect(packets.decode(reply as Buffer)).toMatchObject({ id: 7, questions: [{ name }] });
    const plain = queryFor(name.toLowerCase(), { flags: packets.RECURSION_DESIRED }).toString('hex', 2);
    const sent = new RegExp(`^${protocol} \\S+ [0-9a-f]{4}${plain}$`);
    await expect.poll(() => queries, patiently).toContainEqual(expect.stringMatching(sent));

    const questions = ['one.test', 'secret.test'].map((name) => ({ name, type: 'A' as const }));
    const bad = await guest.exchange(protocol, queryFor('', { questions }), Buffer.alloc(30, 1));
    expect(bad.map(codeOf)).toEqual([1, 1]);
  });

  test('an overlong query ends its connection, and the relay goes on', async () => {
    const guest = await boot(only('one.test'));
    const overlong = Buffer.concat([queryFor('one.test'), Buffer.alloc(5000)]);
    expect(await guest.exchange('tcp', overlong)).toEqual([Buffer.alloc(0)]);
    expect((await guest.exchange('tcp', queryFor('one.test'))).map(codeOf)).toEqual([0]);
  });

  test('lookups share runs of nft, and one that opens nothing new needs none', async () => {
    const guest = await boot(only('*.many.test'));
    const lookUpAll = async () => {
      const before = nftRuns();
      const replies = await guest.exchange('udp', ...many.map((name) => queryFor(name)));
      expect(replies.map(codeOf)).toEqual(many.map(() => 0));
      return nftRuns() - before;
    };
    expect(await lookUpAll()).toBeLessThan(many.length / 2);
    expect(await lookUpAll()).toBe(0);
  });

  test("a child opens those of its parent's addresses that its own rules allow", async () => {
    const parent = await owner.call('create', {});
    await (await lab.guest(parent)).expectAnswers({ 'tcp one.test:80': reached, 'tcp two.test:80': reached });
    const learnt = await owner.call<LearntAddresses>('learnt', parent);
    expect(learnt).toEqual([
      { name: 'one.test', address: one },
      { name: 'two.test', address: two },
    ]);

    const child = await owner.call('create', only('one.test:80'));
    const before = nftRuns();
    await owner.call('learn', child, []);
    await owner.call('learn', child, learnt.slice(1));
    expect(nftRuns()).toBe(before);
    await owner.call('learn', child, learnt);
    await (await lab.guest(child)).expectAnswers({
      [`tcp ${one}:80`]: reached,
      [`tcp ${one}:81`]: 'refused',
      [`tcp ${two}:80`]: 'refused',
    });
    expect(await owner.call('learnt', child)).toEqual(expect.arrayContaining([...learnt]));
    await expect(owner.call('learn', child, [{ name: 'one.test', address: '}' }])).rejects.toThrow(
      'learnt()',
    );
  });
});
