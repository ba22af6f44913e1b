import fc from 'fast-check';
import { expect, test } from 'vitest';
import { checkNetworkOptions } from '#lib/network/index.js';
import { namespaceRules } from '#lib/network/rules.js';

test('options are normalised, and survive being stored', () => {
  const checked = checkNetworkOptions({
    allow: ['10.1.2.3/32', '10.1.2.3', '10.0.0.0/8:0443'],
    deny: ['0.0.0.0/0'],
    dns: undefined,
  });
  expect(checked).toStrictEqual({ allow: ['10.1.2.3', '10.0.0.0/8:443'], deny: ['0.0.0.0/0'] });
  expect(checkNetworkOptions(JSON.parse(JSON.stringify(checked)))).toStrictEqual(checked);
});

test.each([
  [null, TypeError, /network must be an object/],
  [{ alow: [] }, TypeError, /no option 'alow'/],
  [{ allow: '10.0.0.1' }, TypeError, /network.allow must be an array/],
  [{ allow: new Array(1) }, TypeError, /network.allow\[0\]/],
  [{ allow: ['example.com'] }, RangeError, /host names/],
  [{ allow: ['10.1.2.3/8'] }, RangeError, /'10.0.0.0\/8'/],
  [{ allow: ['127.0.0.1:80'] }, RangeError, /never reaches/],
  [{ deny: ['2001:db8::1'] }, RangeError, /IPv6/],
  [{ deny: ['010.0.0.1'] }, RangeError, /IPv4/],
  [{ deny: ['10.0.0.0/33'] }, RangeError, /IPv4/],
  [{ deny: ['10.0.0.1:0'] }, RangeError, /IPv4/],
  [{ deny: ['10.0.0.1:65536'] }, RangeError, /IPv4/],
  [{ deny: ['10.0.0.1\n'] }, RangeError, /IPv4/],
  [{ deny: ['10.0.0.1 accept'] }, RangeError, /IPv4/],
  [{ dns: ['10.0.0.0/8'] }, RangeError, /network.dns\[0\]/],
  [{ dns: new Array(9).fill('10.0.0.1') }, RangeError, /at most 8/],
])('%j is refused', (value, type, message) => {
  expect(() => checkNetworkOptions(value)).toThrow(type);
  expect(() => checkNetworkOptions(value)).toThrow(message);
});

test('any address makes a range with its own leading bits', () => {
  const property = fc.property(fc.ipV4(), fc.integer({ min: 1, max: 31 }), (address, prefix) => {
    const bits = address.split('.').map((part) => Number(part).toString(2).padStart(8, '0'));
    const first = bits.join('').slice(0, prefix).padEnd(32, '0').match(/.{8}/g) ?? [];
    const range = `${first.map((part) => Number.parseInt(part, 2)).join('.')}/${prefix}`;
    expect(checkNetworkOptions({ deny: [range] })).toEqual({ deny: [range] });
    const given = `${address}/${prefix}`;
    if (given !== range) expect(() => checkNetworkOptions({ deny: [given] })).toThrow(`'${range}'`);
  });
  fc.assert(property, { seed: 1 });
});

test('a metadata address is refused ahead of an allowed range around it', () => {
  const link = { name: 'vmfork0', hostAddress: '192.0.2.1', source: '192.0.2.2', trustedSource: '192.0.2.3' };
  expect(namespaceRules({ allow: ['169.254.169.0/24'] }, link, undefined)).toMatch(
    /daddr 169\.254\.169\.254 goto refuse.*daddr 169\.254\.169\.0\/24 accept/s,
  );
});
