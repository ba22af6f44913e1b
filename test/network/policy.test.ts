import { expect, test } from 'vitest';
import { Lookups } from '#lib/network/learnt.js';
import { closedNetwork, parseDestination } from '#lib/network/options.js';
import { anyPort, Policy } from '#lib/network/policy.js';

const numberOf = (address: string) => parseDestination(address).base;
const only = (...allow: string[]) => new Policy({ ...closedNetwork, allow });

test('a metadata address is refused ahead of an allowed range around it', () => {
  const policy = new Policy({ allow: ['169.254.169.0/24'] });
  expect(policy.ruleFor(numberOf('169.254.169.254'), 80)?.allows).toBe(false);
  expect(policy.ruleFor(numberOf('169.254.169.253'), 80)?.allows).toBe(true);
});

test.each([
  '169.254.169.254',
  '168.63.129.16',
  '169.254.64.2',
  '127.0.0.1',
  '0.0.0.0',
  '10.0.0.1',
  '224.0.0.1',
])('no name opens %s', (address) => expect(only('*').portsOpened('a.test', address)).toEqual([]));

test('a wildcard covers names at any depth below its own, and whole labels only', () => {
  const names = [
    'a.x.test',
    'a.b.x.test',
    'x.test',
    'ax.test',
    'a.x.test.evil',
    'a b.x.test',
    '.x.test',
    '.',
  ];
  expect(names.filter((name) => only('*.x.test').relays(name))).toEqual(['a.x.test', 'a.b.x.test']);
});

test.each([
  [['0.0.0.0/0'], false],
  [['128.0.0.0/1', '0.0.0.0/2', '64.0.0.0/2', '8.8.8.8'], false],
  [['0.0.0.0/1', '128.0.0.0/2', '192.0.0.0/3'], false],
  [['0.0.0.0/1', '128.0.0.0/2'], true],
  [['0.0.0.0/1', '128.0.0.0/1:443'], true],
  [['0.0.0.0/0:53'], true],
  [[], true],
])('with %j denied, whether any name is relayed: %s', (deny, relays) => {
  expect(new Policy({ deny }).relays('a.test')).toBe(relays);
});

test('a port that is denied everywhere opens only to a name with that port', () => {
  const policy = new Policy({ deny: ['0.0.0.0/0:443'], allow: ['a.test:443', 'b.test'] });
  const admits = (name: string) => {
    const ports = policy.portsOpened(name, '203.0.113.1');
    return policy.admitsByName(numberOf('203.0.113.1'), 443, (port) => ports.includes(port));
  };
  expect(policy.portsOpened('b.test', '203.0.113.1')).toEqual([anyPort]);
  expect([admits('a.test'), admits('b.test')]).toEqual([true, false]);
});

test('the latest answers are kept, and those that open nothing push out none that do', () => {
  const pairs = (name: string) =>
    Array.from({ length: 5000 }, (_, index) => ({ name, address: `203.0.${index >> 8}.${index & 255}` }));
  const lookups = new Lookups(only('a.test:80', 'a.test:443'), pairs('a.test'));
  const before = lookups.list();
  lookups.add(pairs('b.test'));
  expect(lookups.openings().size).toBe(4096);
  expect(before).toEqual(pairs('a.test').slice(-2048));
  expect(lookups.list()).toEqual([...pairs('b.test').slice(-1024), ...before]);
  expect([before, before[0]].every(Object.isFrozen)).toBe(true);
});
