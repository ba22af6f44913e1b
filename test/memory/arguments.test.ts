import { expect, test } from 'vitest';
import { MemoryImage, saveVmstate } from 'vmfork/memory';
import { closing, expectCode, heldDrains, memoryFile, newPath, open, page, scratchDir } from './setup.js';

const size = 4 * page;
const sample = () => open(memoryFile(4, [0, 4, 1]));
const layerIn = async (image) => closing((await image.layers())[0]);

test.each([
  [TypeError, 'paths', () => MemoryImage.open()],
  [TypeError, 'paths', () => MemoryImage.open([])],
  [TypeError, 'paths', () => MemoryImage.open([3])],
  [TypeError, 'paths', () => MemoryImage.open(new Array(2))],
  [TypeError, 'NUL', () => MemoryImage.open('a\0b')],
  [TypeError, 'layersOnly', () => MemoryImage.open('a', { layersOnly: 1 })],
  [TypeError, 'no option', () => MemoryImage.open('a', { lazy: true })],
  [TypeError, 'AbortSignal', () => MemoryImage.open('a', { signal: {} })],
  [TypeError, 'MemoryImage.open', () => new MemoryImage('memory')],
  [RangeError, 'size', () => MemoryImage.zeros(0)],
  [RangeError, 'multiple', () => MemoryImage.zeros(page + 1)],
  [RangeError, 'size', () => MemoryImage.zeros(2 ** 43)],
  [TypeError, 'offset', (image) => image.read(0n, 1)],
  [TypeError, 'length', (image) => image.read(0)],
  [RangeError, 'offset', (image) => image.read(-1, 1)],
  [RangeError, 'offset', (image) => image.read(Number.NaN, 1)],
  [RangeError, 'length', (image) => image.read(0, 1.5)],
  [RangeError, 'length', (image) => image.read(1, size)],
  [TypeError, 'options', (image) => image.read(0, 1, null)],
  [TypeError, 'path', (image) => image.flatten('')],
  [TypeError, 'MemoryImage', (image) => image.diff({ size })],
  [RangeError, 'size', (image) => image.diff(closing(MemoryImage.zeros(page)))],
  [RangeError, 'size', (image) => image.overlay(closing(MemoryImage.zeros(page)))],
  [TypeError, 'not both', (image) => image.overlay(image, { path: 'a', dir: 'b' })],
  [TypeError, 'everyPage', (image) => image.overlay(image, { everyPage: 'yes' })],
  [TypeError, 'layers', (image) => image.compact([{}], { dir: 'a' })],
  [TypeError, 'layers', (image) => image.compact(new Array(1), { dir: 'a' })],
  [TypeError, 'dir', (image) => image.compact([], {})],
  [TypeError, 'durable', async (image) => (await layerIn(image)).saveAs('a', { durable: 1 })],
  [RangeError, 'mode', (image) => image.map({ mode: 'eager' })],
  [RangeError, 'offset', (image) => image.map({ offset: size })],
  [TypeError, 'offset', (image) => image.map({ offset: 1n })],
  [RangeError, 'length', (image) => image.map({ length: 0 })],
  [RangeError, 'length', (image) => image.map({ offset: 1, length: size })],
  [RangeError, 'fillBytes', (image) => image.map({ mode: 'mapped', fillBytes: 512 })],
  [RangeError, 'power of two', (image) => image.map({ fillBytes: 3 * page })],
  [TypeError, 'socketPath', (image) => image.serve()],
  [TypeError, 'replay', (image) => image.serve('a', { replay: 'no' })],
  [RangeError, 'uid', (image) => image.serve('a', { uid: -1 })],
  [RangeError, 'handshakeTimeoutMs', (image) => image.serve('a', { handshakeTimeoutMs: 0 })],
  [TypeError, 'no option', (image) => image.serve('a', { fillbytes: page })],
  [TypeError, 'apiSocket', () => saveVmstate(undefined, 'a')],
  [TypeError, 'path', () => saveVmstate('a')],
])('wrong argument %#: %o that names %s', async (kind, word, call) => {
  const calling = sample().then(call);
  await expect(calling).rejects.toThrow(kind);
  await expect(calling).rejects.toThrow(word);
});

const calls = {
  read: (image, options?) => image.read(0, 1, options),
  flatten: (image, options?) => image.flatten(newPath(), options),
  diff: (image, options?) => image.diff(image, options),
  layers: (image, options?) => image.layers(options),
  compact: (image, options?) => image.compact([], { dir: scratchDir(), ...options }),
  'a lazy map': (image, options?) => image.map({ mode: 'lazy', ...options }),
  'a mapped map': (image, options?) => image.map({ mode: 'mapped', ...options }),
  serve: (image, options?) => image.serve(newPath(), options),
};

test.each(Object.entries(calls))(
  '%s gives ABORTED for its signal, and CLOSED after close',
  async (_, call) => {
    const image = await sample();
    const signal = AbortSignal.abort('enough');
    await expect(call(image, { signal })).rejects.toMatchObject({ code: 'ABORTED', cause: 'enough' });
    await image.close();
    await expectCode(call(image), 'CLOSED');
  },
);

test('open and the calls of a layer take a signal, and a closed layer gives CLOSED', async () => {
  const signal = AbortSignal.abort();
  await expectCode(MemoryImage.open(memoryFile(1), { signal }), 'ABORTED');
  const layer = await layerIn(await sample());
  await expectCode(layer.findDamage({ signal }), 'ABORTED');
  await expectCode(layer.saveAs(newPath(), { signal }), 'ABORTED');
  await Promise.all([layer.close(), layer.close()]);
  await expectCode(layer.findDamage(), 'CLOSED');
  await expectCode(layer.saveAs(newPath()), 'CLOSED');
});

test('a signal ends the wait for a drain, which goes on', async () => {
  const hold = await heldDrains();
  const below = await sample();
  const image = closing(below.overlay(await open(memoryFile(4, [1, 1, 2]))));
  for (const call of [calls.flatten, calls.diff, calls.layers, calls.compact]) {
    await expectCode(call(image, { signal: AbortSignal.timeout(5) }), 'ABORTED');
  }
  await expectCode(image.waitUntilDrained({ signal: AbortSignal.timeout(5) }), 'ABORTED');
  hold.release();
  expect(await image.diff(below)).toEqual([{ offset: page, length: page }]);
});
