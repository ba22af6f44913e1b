import { join } from 'node:path';
import { expect, test } from 'vitest';
import { benches, titleOf } from '../contract/by-hand.js';
import { boot, page, restore, snapshot } from '../contract/steps.js';
import { tempDir, testStore } from './setup.js';

for (const bench of benches) {
  test.skipIf(bench.skip)(
    `a Full and a Diff go through an archive, and load again on ${titleOf(bench)}`,
    async () => {
      const vm = await boot(bench.binary, { track: true });
      await vm.probe.fill({ mib: 2, seed: 1 });
      const full = await snapshot(vm, 'Full');
      await vm.probe.fill({ offset: 3 * page, length: page, seed: 0 });
      await vm.probe.fill({ offset: 9 * page, length: page, seed: 2 });
      const diff = await snapshot(vm, 'Diff');

      const [store, dir] = [await testStore(), tempDir()];
      const memory = [full.mem_file_path, diff.mem_file_path];
      await store.snapshots.import({ vmstate: diff.snapshot_path, memory, name: 'here' });
      await store.snapshots.export('here', join(dir, 'a.tar.gz'));
      await store.snapshots.import({ archive: join(dir, 'a.tar.gz'), name: 'there' });
      const files = await store.snapshots.export('there', join(dir, 'files'));

      const copy = await restore(bench.binary, { snapshot_path: files.vmstate, mem_file_path: files.memory });
      expect(await copy.probe.checksum()).toBe(await vm.probe.checksum());
    },
  );
}
