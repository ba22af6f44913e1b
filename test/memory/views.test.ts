import { readFileSync, truncateSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import {
  closing,
  descriptors,
  eventually,
  expectBytes,
  expectCode,
  expectImage,
  flipByte,
  heldDrains,
  layerOf,
  memoryFile,
  mib,
  modelOf,
  open,
  page,
  type Write,
} from './setup.js';

const pages = 1100;
const base: Write = [0, 900, 1];
const changes: Write[] = [
  [7, 20, 2],
  [40, 2, 0],
  [pages - 1, 1, 3],
];
const model = modelOf(pages, base, ...changes);
const sample = () => open(memoryFile(pages, base), memoryFile(pages, ...changes));
const flatCopies = () => descriptors(/vmfork-view/);

describe.each(['lazy', 'mapped'] as const)('a %s view', (mode) => {
  test('holds the whole image, or any part of it', async () => {
    const image = await sample();
    for (const range of [
      {},
      { offset: 5 * page + 3 },
      { length: 1 },
      { offset: 39 * page - 1, length: 30 * page + 2 },
      { offset: model.length - 1 },
    ]) {
      await using view = await image.map({ mode, ...range });
      expect([view.mode, view.stats().mode]).toEqual([mode, mode]);
      expectBytes(view.bytes, model.subarray(range.offset).subarray(0, range.length));
    }
  });

  test('keeps its writes from the image, its files and other views', async () => {
    const path = memoryFile(pages, base);
    const image = await open(path);
    const [writer, reader] = (await Promise.all([image.map({ mode }), image.map({ mode })])).map(closing);
    writer.bytes.fill(7, 100, 950 * page);
    expectBytes(writer.bytes, modelOf(pages, base).fill(7, 100, 950 * page));
    for (const bytes of [reader.bytes, closing(await image.map({ mode })).bytes, readFileSync(path)]) {
      expectBytes(bytes, modelOf(pages, base));
    }
    await expectImage(image, modelOf(pages, base));
  });

  test('outlives its image, and closing detaches every array over its bytes', async () => {
    const image = await sample();
    const view = await image.map({ mode, offset: 3 });
    await image.close();
    expectBytes(view.bytes, model.subarray(3));
    const part = view.bytes.subarray(page, 2 * page);
    const closed = view.close();
    expect([view.bytes.length, part.length, part[0]]).toEqual([0, 0, undefined]);
    await Promise.all([closed, view.close(), view.closed]);
    expect(view.stats().mode).toBe(mode);
  });

  test('gives back its mapping and descriptors when it is closed', async () => {
    const image = await sample();
    const view = await image.map({ mode });
    const held = () => [
      ...descriptors(/userfaultfd|vmfork-view/),
      ...(readFileSync('/proc/self/maps', 'utf8').match(/vmfork-view/g) ?? []),
    ];
    expect(held()).not.toEqual([]);
    await Promise.all([view.close(), image.close()]);
    await eventually(() => expect(held()).toEqual([]));
  });

  test('cannot be moved to another thread, which could outlive it', async () => {
    await using view = await (await sample()).map({ mode });
    try {
      structuredClone(view.bytes, { transfer: [view.bytes.buffer] });
    } catch (error) {
      // Older releases of Node copy it instead.
      expect(error.name).toBe('DataCloneError');
    }
    expectBytes(view.bytes, model);
  });
});

describe('a lazy view', () => {
  test('fills only on demand, and counts that', async () => {
    await using view = await (await sample()).map({ fillBytes: page, replay: false });
    expect(view.stats()).toMatchObject({ mode: 'lazy', faults: 0, filledBytes: 0 });
    expect(view.stats().latency).toEqual({ p50Us: 0, p99Us: 0, maxUs: 0, histogram: [] });
    for (const index of [3, 500, 1000]) expect(view.bytes[index * page]).toBe(model[index * page]);
    await view.close();
    expect(view.stats()).toMatchObject({ filledBytes: 3 * page, writeFaults: 0 });
    expect(view.stats().missingFaults).toBeGreaterThanOrEqual(3);
    expect(view.stats().latency.maxUs).toBeGreaterThan(0);
  });

  test.each([undefined, page, 8 * page, 2 * mib])(
    'is right backwards and in strides with fillBytes %s, and after the replay of another range',
    async (fillBytes) => {
      const image = await sample();
      for (const offset of [0, 21 * page, 500 * page]) {
        const expected = model.subarray(offset, offset + 555 * page);
        await using view = await image.map({ fillBytes, offset, length: expected.length });
        for (let at = expected.length - 1; at > 0; at -= 13 * page) expect(view.bytes[at]).toBe(expected[at]);
        expectBytes(view.bytes, expected);
      }
    },
  );

  test.each(['lazy', 'mapped'] as const)(
    'in mode %s waits for the drain, and obeys its signal',
    async (mode) => {
      const hold = await heldDrains();
      const image = closing(
        (await open(memoryFile(pages, base))).overlay(await open(memoryFile(pages, ...changes))),
      );
      await expectCode(image.map({ mode, signal: AbortSignal.timeout(20) }), 'ABORTED');
      hold.release();
      expectBytes(closing(await image.map({ mode })).bytes, model);
    },
  );

  test('is the default only with an option of its own', async () => {
    const image = await open(memoryFile(pages, base));
    const modes = [{}, { replay: false }, { fillBytes: page }].map(
      async (options) => closing(await image.map(options)).mode,
    );
    expect(await Promise.all(modes)).toEqual(['mapped', 'lazy', 'lazy']);
  });

  test('whose file is damaged later does not hang: it is detached, and says why', async () => {
    const path = await layerOf(await open(memoryFile(pages, base)));
    const view = await (await open(path)).map({ mode: 'lazy' });
    flipByte(path, 300 * page);
    Atomics.load(view.bytes, 300 * page);
    await expectCode(view.closed, 'LAYER_DAMAGED');
    expect(view.bytes.length).toBe(0);
    await view.close();
  });

  test('that is closed straight after a damaged page still says so', async () => {
    const path = await layerOf(await open(memoryFile(pages, base)));
    const view = await (await open(path)).map({ mode: 'lazy' });
    flipByte(path, 0);
    Atomics.load(view.bytes, 0);
    await view.close();
    await expectCode(view.closed, 'LAYER_DAMAGED');
  });

  test('can be closed amid a replay, 1000 times, and leaves no descriptor', async () => {
    const image = await sample();
    for (let round = 0; round < 1000; round++) {
      await using view = await image.map({ mode: 'lazy' });
      for (let at = 0; at < (round === 0 ? model.length : 1); at += 9 * page) {
        expect(view.bytes[at]).toBe(model[at]);
      }
    }
    await eventually(() => expect(descriptors(/userfaultfd/)).toEqual([]));
  });
});

describe('a mapped view', () => {
  test('is refused for a damaged page, and is not harmed by later damage', async () => {
    const path = await layerOf(await open(memoryFile(pages, base)));
    const image = await open(path);
    await using view = await image.map({ mode: 'mapped', length: 2 * mib });
    truncateSync(path, page);
    expectBytes(view.bytes, modelOf(pages, base).subarray(0, 2 * mib));
    await expectCode(image.map({ mode: 'mapped' }), 'LAYER_DAMAGED');
  });

  test('shares one copy with the other views of its range, also through a clone', async () => {
    const image = await sample();
    const clone = closing(image.clone());
    for (const from of [image, image, clone]) closing(await from.map({ mode: 'mapped' }));
    await eventually(() => {
      const inodes = readFileSync('/proc/self/maps', 'utf8').match(/\d+(?= +\/memfd:vmfork-view)/g);
      expect([inodes.length, new Set(inodes).size]).toEqual([3, 1]);
    });
  });

  test('leaves only the latest copy behind, so that a walk over an image does not collect all of it', async () => {
    const image = await sample();
    for (let offset = 0; offset < 100 * page; offset += page) {
      await using view = await image.map({ mode: 'mapped', offset, length: page });
      expect(view.bytes[5]).toBe(model[offset + 5]);
    }
    await eventually(() => expect(flatCopies()).toHaveLength(1));
  });

  test('fails with CLOSED, and leaves nothing, if its image is closed at once', async () => {
    const image = await sample();
    await Promise.all([expectCode(image.map({ mode: 'mapped' }), 'CLOSED'), image.close()]);
    expect(flatCopies()).toEqual([]);
  });
});
