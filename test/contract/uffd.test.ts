import { describe, expect, test } from 'vitest';
import { arenaFileOffset, checksumOf, fillPattern } from 'vmfork/testing';
import { benches, titleOf, whyNoUffd } from './by-hand.js';
import { balloon, boot, eventually, mib, page, restore, serve, snapshot } from './steps.js';

const eventRemove = 8;

for (const usual of benches) {
  const bench = { ...usual, skip: usual.skip ?? whyNoUffd(usual) };
  const { binary } = bench;

  describe.skipIf(bench.skip)(`a Uffd load on ${titleOf(bench)}`, () => {
    test('hands over a non-blocking descriptor, and keeps the socket open until it exits', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const handler = await serve(files);
      const vm = await restore(binary, files, { mem_backend: handler.backend });
      expect(await handler.first('handshake')).toEqual({
        event: 'handshake',
        blocking: false,
        readable: expect.any(Boolean),
        features: eventRemove,
        regions: [
          {
            base_host_virt_addr: expect.any(Number),
            size: 8 * mib,
            offset: 0,
            page_size: page,
            page_size_kib: page,
          },
        ],
      });
      await vm.probe.ping();
      expect(handler.seen('closed')).toEqual([]);
      await vm.close();
      await handler.first('closed');
    });

    test('touches guest memory even if it does not resume', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const handler = await serve(files);
      await restore(binary, files, { mem_backend: handler.backend, resume_vm: false });
      expect((await handler.first('fault')).offset).toBeLessThan(arenaFileOffset);
    });

    test('needs two blocks of 64 KiB for the first reply', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      const handler = await serve(files);
      const vm = await restore(binary, files, { mem_backend: handler.backend });
      await vm.probe.ping();
      await vm.close();
      await handler.first('closed');
      expect(new Set(handler.seen('fault').map(({ offset }) => offset >> 16)).size).toBeLessThanOrEqual(2);
    });

    test('pulls the whole image through the handler for a Full snapshot', async () => {
      const parent = await boot(binary, { memoryMiB: 3 });
      await parent.probe.fill({ seed: 3 });
      const files = await snapshot(parent, 'Full');
      const child = await restore(binary, files, { mem_backend: (await serve(files)).backend });
      const grandchild = await restore(binary, await snapshot(child, 'Full'));
      expect(await grandchild.probe.checksum()).toBe(await parent.probe.checksum());
    });

    test('reports a discard as REMOVE', async () => {
      const parent = await boot(binary, { devices: balloon });
      await parent.probe.fill({ mib: 1, seed: 1 });
      const files = await snapshot(parent, 'Full');
      const handler = await serve(files);
      const { probe } = await restore(binary, files, { mem_backend: handler.backend });
      const range = { offset: 2 * page, length: 3 * page };
      expect(await probe.checksum(range)).toBe(await parent.probe.checksum(range));
      await probe.discard(range);
      expect(await handler.first('remove')).toMatchObject({
        offset: arenaFileOffset + 2 * page,
        length: 3 * page,
      });
      expect(await probe.checksum(range)).toBe(checksumOf(Buffer.alloc(range.length), range.offset));
    });

    test('splits a guest above 3 GiB into two regions that are laid end to end in the file', async () => {
      const parent = await boot(binary, { memoryMiB: 3080, vcpus: 2, track: true });
      const range = { offset: 3072 * mib - arenaFileOffset - 4 * page, length: 8 * page };
      await parent.probe.fill({ ...range, seed: 9 });
      const files = await snapshot(parent, 'Diff');
      const handler = await serve(files);
      const lazy = await restore(binary, files, { mem_backend: handler.backend });
      const mapped = await restore(binary, files);

      const { regions } = await handler.first('handshake');
      expect(regions).toMatchObject([
        { offset: 0, size: 3072 * mib },
        { offset: 3072 * mib, size: 8 * mib },
      ]);
      expect(regions[1].base_host_virt_addr).not.toBe(regions[0].base_host_virt_addr + regions[0].size);
      const model = Buffer.alloc(range.length);
      fillPattern(model, range.offset, 9);
      expect(await lazy.probe.checksum(range)).toBe(checksumOf(model, range.offset));
      expect(await mapped.probe.checksum(range)).toBe(checksumOf(model, range.offset));
      expect(await lazy.probe.info()).toEqual({ arenaBytes: 3080 * mib - arenaFileOffset, vcpus: 2 });
      await eventually(() =>
        expect(handler.seen('fault')).toContainEqual({ event: 'fault', offset: 3072 * mib }),
      );
    });
  });
}
