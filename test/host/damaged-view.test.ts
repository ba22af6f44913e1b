// A view of a damaged layer is refused, since its reader could not be stopped from seeing zeros.
import { expect, test } from 'vitest';
import {
  expectBytes,
  expectCode,
  flipByte,
  layerOf,
  memoryFile,
  modelOf,
  open,
  page,
  type Write,
} from '../memory/setup.js';

const pages = 512;
const whole: Write = [0, pages, 1];

test.each(['auto', 'lazy', 'mapped'] as const)('one flipped byte fails map() in mode %s', async (mode) => {
  const path = await layerOf(await open(memoryFile(pages, whole)));
  flipByte(path, 300 * page + 5);
  const image = await open(path);
  await expectCode(image.map({ mode }), 'LAYER_DAMAGED');
  await expectCode(image.map({ mode, offset: 290 * page, length: 20 * page }), 'LAYER_DAMAGED');

  await using sound = await image.map({ mode, length: 64 * page });
  expectBytes(sound.bytes, modelOf(pages, whole).subarray(0, 64 * page));
  expect(sound.mode).toBe(mode === 'auto' ? 'mapped' : mode);
});
