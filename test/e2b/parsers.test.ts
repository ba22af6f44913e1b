import { text } from 'node:stream/consumers';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { routes } from '#lib/daemon/api/routes.js';
import { offeredRoute } from '#lib/e2b/daemon-proxy.js';
import { resolvePath, userIn } from '#lib/e2b/envd/guest.js';
import { readParts } from '#lib/e2b/envd/multipart.js';
import { createLog } from '#lib/e2b/log.js';
import { toNetwork } from '#lib/e2b/rest/network.js';
import { pageOf } from '#lib/e2b/rest/paging.js';
import { parseMetadataFilter } from '#lib/e2b/rest/queries.js';
import { destinationOf } from '#lib/e2b/routing.js';
import { Tokens } from '#lib/e2b/tokens.js';

const id = 'vm-0123456789abcdef';
const anyText = fc.string({ unit: 'grapheme' });
const joined = (...pieces: string[]) =>
  fc.array(fc.constantFrom(...pieces), { maxLength: 7 }).map((some) => some.join(''));
const orStatus = (work) => {
  try {
    return work();
  } catch (error) {
    return error.status;
  }
};

test('any request has one destination, or is a 400', () => {
  const words = joined('80', '-', id, '.', ':', '49983', '0', '99999', 'x');
  const headers = fc.record(
    { host: words, 'e2b-sandbox-id': words, 'e2b-sandbox-port': words },
    { requiredKeys: [] },
  );
  fc.assert(
    fc.property(joined('/', 'files', 'v1', 'health', '?'), headers, (url, headers) => {
      const found = orStatus(() => destinationOf({ url, headers }));
      if (found.to === 'port')
        expect(found.port >= 1 && found.port <= 65_535 && found.port !== 49_983).toBe(true);
      else expect([400, 'rest', 'daemon', 'envd']).toContain(found.to ?? found);
    }),
    { numRuns: 2000 },
  );
});

test("no path that is passed on has other segments than its route's", () => {
  const tail = joined('/', 'vms', 'boots', 'ports', 'run', '..', '%2F', '#', ';', '?', '\\', ' ', 'a');
  fc.assert(
    fc.property(
      fc.constantFrom('GET', 'POST', 'DELETE'),
      fc.constantFrom('/v1/', '/v1/vms/'),
      tail,
      (method, head, tail) => {
        const route = offeredRoute({ method, url: head + tail });
        if (!route) return;
        const [path] = (head + tail).split('?');
        expect(Object.values(routes).filter(({ isLocal }) => !isLocal)).toContain(route);
        expect([path.split('/').length, /[#;\\ ]/.test(path)]).toEqual([route.path.split('/').length, false]);
      },
    ),
    { numRuns: 5000 },
  );
});

test('a token that is changed anywhere opens nothing', () => {
  const tokens = new Tokens({ apiKey: 'key', secret: 'secret' });
  const token = tokens.access(id);
  fc.assert(
    fc.property(fc.nat(token.length), fc.nat(3), anyText, (at, cut, added) => {
      const changed = token.slice(0, at) + added + token.slice(at + cut);
      expect(tokens.openedBy(changed)).toBe(changed === token ? id : undefined);
    }),
  );
  expect(new Tokens({ apiKey: 'key', secret: 'other' }).openedBy(token)).toBeUndefined();
  expect(() => new Tokens({ apiKey: '', secret: 'secret' })).toThrow(TypeError);
});

test("metadata filters and users' names survive their encodings", () => {
  fc.assert(
    fc.property(fc.array(fc.tuple(anyText, anyText)), joined('%', '25', '=', '&', 'f'), (pairs, junk) => {
      const query = new URLSearchParams(pairs.map((pair) => pair.map(encodeURIComponent)));
      expect(parseMetadataFilter(String(query))).toEqual(pairs);
      expect(orStatus(() => parseMetadataFilter(junk) && 200)).toBeOneOf([200, 400]);
    }),
  );
  fc.assert(
    fc.property(anyText, (name) => {
      expect(userIn(`Basic ${Buffer.from(`${name}:`).toString('base64')}`)).toBe(
        name.split(':')[0] || undefined,
      );
    }),
  );
});

test('pages give each item once, in order', () => {
  fc.assert(
    fc.property(
      fc.uniqueArray(fc.string({ minLength: 1 })),
      fc.integer({ min: 1, max: 4 }),
      (items, limit) => {
        const seen = [];
        let nextToken: string | undefined;
        do {
          const page = { limit, nextToken, order: 'asc' };
          const headers = new Map();
          seen.push(...pageOf(items, String, page, { header: headers.set.bind(headers) }));
          nextToken = headers.get('x-next-token');
        } while (nextToken);
        expect(seen).toEqual(items.toSorted());
      },
    ),
  );
});

test('a multipart body gives its parts however it is split, and a damaged one never hangs', async () => {
  const read = async (body: Buffer, size: number) => {
    async function* chunks() {
      for (let at = 0; at < body.length; at += size) yield body.subarray(at, at + size);
    }
    const parts = [];
    await readParts(
      'multipart/form-data; boundary=EDGE',
      chunks(),
      async (name, data) => void parts.push([name, await text(data)]),
    );
    return parts;
  };
  const contents = fc.array(
    fc.oneof(joined('\r\n', '--', '--E', 'DG', 'a'), fc.constant('x'.repeat(70_000))),
    {
      minLength: 1,
      maxLength: 4,
    },
  );
  await fc.assert(
    fc.asyncProperty(
      contents,
      fc.integer({ min: 1, max: 150 }),
      fc.nat(),
      fc.nat(40),
      async (files, pieces, at, cut) => {
        const heads = files.map(
          (data, n) =>
            `--EDGE\r\nContent-Disposition: form-data; name="file"; filename="/d/${n}"\r\n\r\n${data}\r\n`,
        );
        const body = Buffer.from(`${heads.join('')}--EDGE--\r\n`);
        const size = Math.ceil(body.length / pieces);
        expect(await read(body, size)).toEqual(files.map((data, n) => [`/d/${n}`, data]));
        const start = body.subarray(0, at % body.length);
        for (const damaged of [start, Buffer.concat([start, body.subarray(start.length + cut)])]) {
          expect(
            await read(damaged, size).then(
              () => 200,
              (error) => error.status,
            ),
          ).toBeOneOf([200, 400]);
        }
      },
    ),
    { numRuns: 40 },
  );
});

test("a path starts in the user's home, if there is a user", () => {
  const from = (user, cwd) =>
    ['', 'a', '~/a', '~a', '/a'].map((path) => resolvePath({ user, notes: { cwd } }, path));
  expect(from('app', '/srv')).toEqual(['/srv', '~/a', '~/a', '~/~a', '/a']);
  expect(from('app')[0]).toBe('~');
  expect(from()).toEqual(['.', 'a', '~/a', '~a', '/a']);
});

test("E2B's network rules become vmfork's", () => {
  expect(toNetwork({ allowInternetAccess: true })).toBe(true);
  expect(toNetwork({ allowInternetAccess: false })).toBe(false);
  expect(toNetwork({ denyOut: ['0.0.0.0/0', '::/0'] })).toBe(false);
  expect(toNetwork({ allowInternetAccess: false, allowOut: ['*.example.com'] })).toEqual({
    allow: ['*.example.com'],
    deny: ['0.0.0.0/0'],
  });
  expect(toNetwork({ denyOut: ['192.0.2.0/24'], dnsServers: ['192.0.2.1'] })).toEqual({
    allow: [],
    deny: ['192.0.2.0/24'],
    dns: ['192.0.2.1'],
  });
});

test("the log has an error's place and not its words", () => {
  const lines = [];
  createLog('info', { write: (line) => lines.push(line) }).error(
    { err: new Error('private\n    at private') },
    'Failed',
  );
  expect(lines).toEqual([expect.stringContaining('parsers.test.ts')]);
  expect(lines[0]).not.toContain('private');
});
