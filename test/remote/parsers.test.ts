import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { checkRemote } from '#lib/remote/options.js';
import { decodeManifest, encodeManifest } from '#lib/store/remote/format.js';

beforeEach(() => {
  for (const name of Object.keys(process.env)) if (/^AWS_|^VMFORK_REMOTE/.test(name)) vi.stubEnv(name, '');
});
afterEach(() => vi.unstubAllEnvs());

test.each([
  [{ url: 's3://bucket' }, 'https://bucket.s3.us-east-1.amazonaws.com/', ''],
  [{ url: 's3://a.b/c//d/', region: 'cn-north-1' }, 'https://s3.cn-north-1.amazonaws.com.cn/a.b/', 'c/d/'],
  [{ url: 's3://bucket/p', endpoint: 'http://127.0.0.1:9/s3' }, 'http://127.0.0.1:9/s3/bucket/', 'p/'],
])('%j is at %s', (options, base, prefix) => {
  expect(checkRemote(options)).toMatchObject({ base: new URL(base), prefix });
});

test('variables are read as a file from Windows leaves them, and an empty one is not set', () => {
  expect(checkRemote(undefined)).toBeUndefined();
  const variables = {
    ...{
      VMFORK_REMOTE: 's3://bucket/p',
      VMFORK_REMOTE_CACHE_MIB: '2',
      AWS_ENDPOINT_URL: 'http://127.0.0.1:9',
    },
    ...{ AWS_DEFAULT_REGION: 'auto', AWS_ACCESS_KEY_ID: 'id', AWS_SECRET_ACCESS_KEY: 'secret' },
  };
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, `${value}\r`);
  expect(checkRemote(undefined)).toMatchObject({
    ...{
      url: 's3://bucket/p',
      region: 'auto',
      cacheBytes: 2 ** 21,
      base: new URL('http://127.0.0.1:9/bucket/'),
    },
    credentials: { accessKeyId: 'id', secretAccessKey: 'secret' },
  });
  expect(checkRemote(false)).toBeUndefined();
});

test.each([
  ['bucket/prefix', /s3:\/\/bucket/],
  ['s3://bucket/../other', /s3:\/\/bucket/],
  [{ url: 's3://bucket', endpoint: 'localhost:9000' }, /http:\/\//],
  [{ url: 's3://bucket', endpoint: 'http://me:secret@127.0.0.1' }, /^(?!.*secret).*password/],
  [{ url: 's3://bucket', region: 'a/b' }, /region/],
  [{ url: 's3://bucket', credentials: { accessKeyId: 'a' } }, /secretAccessKey/],
])('%j is refused', (options, words) => {
  expect(() => checkRemote(options)).toThrow(words);
});

const manifest = {
  ...{
    vmforkRemote: 1,
    id: 'snap-0123456789abcdef',
    name: 'a',
    metadata: {},
    machine: null,
    vmstate: 'AA==',
  },
  ...{
    origin: { firecracker: '1', cpu: 'c', kernel: 'k' },
    pushedAt: '2026-01-01T00:00:00.000Z',
    memoryBytes: 4096,
  },
  layers: [{ id: 'a'.repeat(32), bytes: 4153, slots: 1 }],
  stacks: [{ name: 'drive', bytes: 512, layers: [] }],
  files: [{ name: 'root', layers: [], id: 'b'.repeat(32), bytes: 1, checksum: 1 }],
};

test('a manifest with any bit changed is the same or is refused', async () => {
  const bytes = await encodeManifest(manifest);
  for (let bit = 0; bit < 8 * bytes.length; bit += 3) {
    const changed = Buffer.from(bytes);
    changed[bit >> 3] ^= 1 << (bit & 7);
    const read = await decodeManifest(changed, 'here').catch(({ code }) => code);
    expect([manifest, 'LAYER_DAMAGED']).toContainEqual(read);
  }
});

test('no field of a manifest gives a path, or any other error than those for a damaged or newer one', async () => {
  const field = fc.constantFrom(...Object.keys(manifest));
  const entry = fc.record({
    name: fc.constantFrom('../a', 'a'),
    id: fc.constantFrom('../a', 'a'.repeat(32)),
    bytes: fc.integer(),
    slots: fc.integer(),
    checksum: fc.nat(),
    layers: fc.constant([]),
  });
  const property = fc.asyncProperty(field, fc.oneof(fc.jsonValue(), fc.array(entry)), async (name, value) => {
    const read = await decodeManifest(gzipSync(JSON.stringify({ ...manifest, [name]: value })), 'here').catch(
      ({ code }) => code,
    );
    if (typeof read === 'object')
      expect(JSON.stringify([read.id, read.layers, read.files, read.stacks])).not.toContain('..');
    else expect(['LAYER_DAMAGED', 'UNSUPPORTED_VERSION']).toContain(read);
  });
  await fc.assert(property, { seed: 16, numRuns: 500 });
  await expect(decodeManifest(gzipSync('{"vmforkRemote":2}'), 'here')).rejects.toThrow('Upgrade');
});
