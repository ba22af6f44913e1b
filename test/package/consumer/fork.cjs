// Uses the addon, its threads, the launcher, the database's worker and the store, however they were loaded.
const assert = require('node:assert/strict');

module.exports = async function fork({ Host, VmforkError }, { Probe, probeGuest, simulator }) {
  const host = await Host.open({ firecracker: process.argv[2] === 'simulator' ? simulator : undefined });
  try {
    const vm = await host.boot({ ...probeGuest, memoryMiB: 64 });
    const parent = new Probe(vm);
    await parent.fill({ mib: 8, seed: 1 });
    const checksum = await parent.checksum({ mib: 8 });
    await parent.startWriter({ offsetMiB: 8, mib: 1 });

    const { children, snapshot, strategy, drained } = await vm.fork({ count: 4 });
    await parent.fill({ mib: 8, seed: 2 });
    for (const child of children.map((child) => new Probe(child))) {
      assert.equal(await child.checksum({ mib: 8 }), checksum);
      assert.equal((await child.verifyWriter()).consistent, true);
      await child.stopWriter();
    }
    await parent.stopWriter();
    await drained;

    await snapshot.keep({ name: 'kept', replace: true });
    await vm.rollback('kept');
    assert.equal(await parent.checksum({ mib: 8 }), checksum);
    assert.equal((await host.lineage.find({ parent: snapshot.id })).length, children.length + 1);
    await assert.rejects(host.restore('missing'), VmforkError);
    console.log(`forked ${children.length} children ${strategy}`);
  } finally {
    await host.close();
  }
};
