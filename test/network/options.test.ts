import fc from 'fast-check';
import { expect, test } from 'vitest';
import { checkNetworkOptions } from '#lib/network/index.js';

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
  [{ deny: ['example.com'] }, RangeError, /deny '0.0.0.0\/0' and allow the host names/],
  [{ allow: ['https://pypi.org/simple'] }, RangeError, /without a scheme or a path/],
  [{ allow: ['pypi.org'], dns: [] }, RangeError, /network.dns must be left out/],
  [{ allow: ['10.0.0.256'] }, RangeError, /IPv4/],
  [{ allow: ['2001:db8::1'] }, RangeError, /IPv6/],
  [{ allow: [''] }, RangeError, /IPv4/],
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

test('host names are normalised, and survive being stored', () => {
  const allow = [
    'PyPI.org.',
    'pypi.org',
    '*.Bücher.example:0443',
    '_srv.a-1.test',
    '3com.test',
    '*',
    '*:443',
  ];
  const checked = checkNetworkOptions({ allow });
  expect(checked.allow).toEqual(['pypi.org', '*.xn--bcher-kva.example:443', ...allow.slice(3)]);
  expect(checkNetworkOptions(checked)).toStrictEqual(checked);
});

test.each([
  ...[
    'pypi.org/simple',
    'pypi.org?x',
    'me@pypi.org',
    'pypi.org\n',
    'py\tpi.org',
    'py%70i.org',
    'a.org,b.org',
  ],
  ...['*pypi.org', 'a.*.org', '*.*.org', '*.', '.pypi.org', 'a..org', 'a.org..', '0x7f.1', '*.0.0.1'],
  ...['a.org:0', 'a.org:65536', 'a.org:https', `${'a'.repeat(64)}.org`, `${'a.'.repeat(126)}org`],
])('%j is not a host name', (entry) => {
  expect(() => checkNetworkOptions({ allow: [entry] })).toThrow(/allow\[0\] must be a host name.*'pypi.org'/);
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
