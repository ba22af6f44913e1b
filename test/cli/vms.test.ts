import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { Host } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { toLabels } from '#lib/sandbox/label.js';
import { benches, titleOf } from '../contract/by-hand.js';
import { faultySimulator } from '../vm/setup.js';
import { eventually, isAlive, linesOf, pathWithoutFirecracker, shell, withProbe } from './setup.js';

for (const bench of benches) {
  describe.skipIf(bench.skip)(titleOf(bench), () => {
    test('memory lasts through a fork, a rollback, a suspension and a restore', async () => {
      const { run, ok, json, states, fill, checksum } = shell({ env: { VMFORK_FIRECRACKER: bench.binary } });
      const started = await run(['start', '--name', 'box', '--memory', '0.125GiB']);
      expect(started).toMatchObject({ stdout: expect.stringMatching(/^vm-[0-9a-f]{16}\n$/), code: 0 });
      expect(started.stderr.includes('(simulated)')).toBe(bench.binary === simulator);
      await fill('box', 1);
      const first = await checksum('box');
      await ok('snapshot', 'create', 'box', 'first');
      const children = linesOf(
        await ok('fork', 'box', '-n', '2', '--meta', 'reward=0.5', '--meta', 'python=3.10'),
      );
      await fill('box', 2);
      const second = await checksum('box');
      expect(second).not.toBe(first);
      expect(await checksum(children[1])).toBe(first);

      expect(await ok('suspend', 'box')).toBe(started.stdout);
      expect(await json('ls')).toMatchObject([
        { name: 'box', state: 'suspended', memoryMiB: 128 },
        { name: 'box-1', id: children[0], state: 'running', metadata: { reward: 0.5, python: '3.10' } },
        { name: 'box-2', id: children[1], state: 'running', metadata: { reward: 0.5, python: '3.10' } },
      ]);
      expect(await ok('start', 'box')).toBe(started.stdout);
      expect(await checksum('box')).toBe(second);
      expect(await ok('rollback', 'box', 'first')).toBe(started.stdout);
      expect(await checksum('box')).toBe(first);

      expect(linesOf(await ok('kill', '--all'))).toHaveLength(3);
      await ok('start', 'first', '--name', 'again', '--memory-mode', 'mapped');
      expect(await checksum('again')).toBe(first);
      expect(await states('--all')).toEqual(['box killed', 'box-1 killed', 'box-2 killed', 'again running']);
    });
  });
}

test('without Firecracker, start points to the simulator, which then need not be named again', async () => {
  const { ok, fails, states } = shell({ env: { PATH: pathWithoutFirecracker } });
  await fails(5, /vmfork setup.*vmfork --simulator start/s, 'start');
  await ok('--simulator', 'start', '--name', 'box');
  await ok('snapshot', 'create', 'box', 'saved');
  await ok('suspend', '--all');
  await ok('start', 'box');
  await ok('start', 'saved', '-n', '2', '--name', 'try');
  expect(await states()).toEqual(['box running', 'try-1 running', 'try-2 running']);
});

test.skipIf(benches[1].skip)(`${titleOf(benches[1])} and the simulator share a holder`, async () => {
  const { ok, json, fails } = await withProbe();
  await ok('start', '--name', 'real');
  await ok('suspend', '--all');
  await fails(4, /different host/, '--simulator', 'start', 'real');
  await ok('start', '--all');
  expect(await json('ls')).toMatchObject([{ simulated: true }, { simulated: false }]);
});

test('a kernel and its drives are found from the directory of the command', async () => {
  const { home, json, fails } = shell({ env: { VMFORK_FIRECRACKER: simulator } });
  writeFileSync(join(home, 'my disk:1.img'), Buffer.alloc(2 ** 20));
  const boot = ['start', '--kernel', probeGuest.kernel, '--ready', probeGuest.ready, '--vcpus', '2'];
  await fails(3, /missing\.img/, ...boot, '--drive', 'missing.img:ro');
  const { vms } = await json(...boot, '--drive', 'my disk:1.img:copy');
  expect(vms).toMatchObject([{ name: null, vcpus: 2 }]);
  expect(await json('fork', vms[0].id.slice(3, 9))).toMatchObject({
    parent: vms[0].id,
    disks: [{ id: 'drive0' }],
  });
});

test('names are never given twice, also by commands that run at once', async () => {
  const { run, ok, fails, states } = await withProbe();
  await fails(4, /already a VM named "box"/, 'fork', 'box', '--name', 'box');
  const racing = await Promise.all([1, 2].map(() => run(['fork', 'box', '--name', 'one'])));
  expect(racing.map(({ code }) => code).sort()).toEqual([0, 4]);
  await Promise.all([1, 2].map(() => ok('fork', 'box', '-n', '2')));
  expect(linesOf(await ok('kill', 'box-*'))).toHaveLength(4);
  expect(await states()).toEqual(['box running', 'one running']);
});

test('mistakes are explained, and change nothing', async () => {
  const { ok, fails, states } = await withProbe();
  await ok('fork', 'box', '--name', 'asleep');
  await ok('suspend', 'asleep');
  await Promise.all([
    fails(3, /no VM "bxo". See "vmfork ls"/, 'kill', 'box', 'bxo'),
    fails(3, /no VM ""/, 'kill', ''),
    fails(2, /Name the VMs, or give --all/, 'kill'),
    fails(4, /asleep is suspended. Wake it with "vmfork start vm-/, 'fork', 'asleep'),
    fails(4, /box is running already/, 'start', 'box'),
    fails(2, /--memory has no effect/, 'start', 'asleep', '-m', '1G'),
    fails(2, /--env needs a VM from an image/, 'fork', 'box', '-e', 'A=1'),
    fails(3, /no snapshot "never"/, 'rollback', 'box', 'never'),
    fails(125, /box has no guest agent/, 'exec', 'box', '--', 'ls'),
    fails(5, /simulator cannot boot Linux/, '--simulator', 'build', '.', '--name', 'image'),
  ]);
  expect(await states('--all')).toEqual(['box running', 'asleep suspended']);
  await ok('kill', 'asleep');
  await fails(3, /asleep has ended \(killed\)/, 'fork', 'asleep');
});

test("another program's VM is listed, and left alone", async () => {
  const { dir, fails, states } = shell();
  const host = await Host.open({ dir, firecracker: simulator, pool: 0 });
  onTestFinished(() => host.close());
  const vm = await host.boot({ ...probeGuest, name: 'theirs' });
  await host.lineage.get(vm);
  expect(await states()).toEqual(['theirs elsewhere']);
  await fails(4, /runs in another program/, 'kill', 'theirs');
  expect(vm.state).toBe('running');
});

test('a sandbox does not start on a Firecracker before 1.16', async () => {
  const { binary } = faultySimulator('', '1.15.1');
  const { dir, fails, states } = shell({ env: { VMFORK_FIRECRACKER: binary } });
  await using host = await Host.open({ dir, firecracker: binary, pool: 0 });
  const labels = toLabels({ envs: {}, settings: {}, positions: [] });
  const vm = await host.boot({ ...probeGuest, memoryMiB: 16, labels });
  await (await vm.snapshot({ name: 'image' })).close();
  await host.close();
  await fails(5, /1\.15\.1, and sandboxes need 1\.16/, 'start', 'image');
  expect(await states()).toEqual([]);
});

test('logs follow a console to its end, and outlast the holder', async () => {
  const { begin, ok, json, states, box } = await withProbe();
  const follower = begin(['logs', '-f', 'box']);
  await eventually(follower.printed).toBe('probe ready\n');
  await ok('send', 'box', '@tagp');
  await eventually(follower.printed).toBe('probe ready\n=tag\n');
  await ok('send', 'box', '@endq');
  expect((await follower.done).code).toBe(0);
  await eventually(() => isAlive(box.holderPid)).toBe(false);
  expect(await states('--all')).toEqual(['box exited']);
  expect(await json('logs', 'box')).toEqual({ id: box.id, text: follower.printed() });
});
