// What a fork's children share with their parent, and what each has of its own.
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import type { Host } from 'vmfork';
import { type CommandHandle, Sandbox } from 'vmfork/sandbox';
import { guestTimeoutMs } from './fixtures.js';
import { ask, expectedChecksum, startHolder } from './holder.js';
import { clockError, create, debian, openHost, sh } from './sandboxes.js';

let host: Host;
let from: string;
beforeAll(async () => {
  host = await openHost();
  from = await debian(host);
  return () => host.close();
});

test('a Python process that holds 64 MiB goes on in 4 children, three generations deep', async () => {
  let parent = await create(host, from);
  const pid = await startHolder(parent, 64);
  const marks: string[] = [];
  for (const generation of [1, 2, 3]) {
    await using fork = await parent.fork({ count: 4 });
    expect(fork).toMatchObject({ strategy: 'live', memory: 'shared' });
    const family = [...fork.children, parent];
    for (const [index, box] of family.entries()) {
      const mark = `${generation}.${index}`;
      expect(await ask(box, pid, `mark ${mark}`)).toBe([...marks, mark].join());
      await box.files.write(`/files/${mark}`, mark);
    }
    for (const [index, box] of family.entries()) {
      const names = (await box.files.list('/files')).map(({ name }) => name);
      expect(names).toEqual([...marks, `${generation}.${index}`]);
    }
    marks.push(`${generation}.${generation}`);
    const heir = fork.take(fork.children[generation]);
    onTestFinished(() => heir.kill());
    await parent.kill();
    parent = heir;
  }
  expect(await ask(parent, pid, 'checksum')).toBe(expectedChecksum(64, marks));
});

test('a streaming command carries on in three generations, with no byte lost or repeated', async () => {
  const script =
    'i=0; until [ -e /stop ]; do echo $((i+=1)) é; [ $((i%40)) != 0 ] || sleep 1; done; echo $i >&2';
  const first = await create(host, from);
  const handle = await first.commands.run(['sh', '-c', script], { background: true, timeoutMs: 0 });
  const line: { box: Sandbox; handle: CommandHandle; before: string }[] = [
    { box: first, handle, before: '' },
  ];
  for (let generation = 0; generation < 3; generation++) {
    const parent = line[generation];
    await vi.waitUntil(() => parent.handle.stdout, { timeout: guestTimeoutMs, interval: 100 });
    let before = '';
    // Nothing is handed to the parent's reader between the start of a capture and this event.
    host.once('checkpoint', () => {
      before = parent.before + parent.handle.stdout;
    });
    await using fork = await parent.box.fork();
    const box = fork.take(fork.children[0]);
    onTestFinished(() => box.kill());
    line.push({ box, handle: await box.commands.connect(handle.pid, { timeoutMs: 0 }), before });
    expect(await sh(parent.box, 'echo new; : >/stop')).toBe('new');
  }
  expect(await sh(line[3].box, 'echo new; : >/stop')).toBe('new');

  for (const { handle, before } of line) {
    const { stdout, stderr } = await handle.wait();
    const lines = Array.from({ length: Number(stderr) }, (_, index) => `${index + 1} é\n`);
    expect(before + stdout).toBe(lines.join(''));
    expect(handle.skippedBytes).toBe(0);
  }
});

test('8 children of a 5 s old snapshot have their own randomness, time, names and envs', async () => {
  const parent = await create(host, from, { envs: { ROLE: 'parent', INHERITED: 'too' } });
  const script = `read -r random </proc/sys/kernel/random/uuid; read -r name </proc/sys/kernel/hostname
    read -r machine </etc/machine-id; echo $random $machine $name $ROLE $INHERITED $FROM_IMAGE`;
  // The generator that the children inherit has been in use.
  const seen = [(await sh(parent, script)).split(' ')];
  await using snapshot = await parent.checkpoint();
  await parent.kill();
  await sleep(5000);

  const each = (index: number) => ({ envs: { ROLE: `child${index}` } });
  await using fork = await Sandbox.restore(host, snapshot, { count: 8, each });
  for (const [index, child] of fork.children.entries()) {
    expect(await clockError(child)).toBeLessThan(1000);
    seen.push((await sh(child, script)).split(' '));
    expect(seen[index + 1].slice(2)).toEqual([child.id, `child${index}`, 'too', 'yes']);
    const log = await child.files.read('/hook.log');
    expect(log.split('\n').slice(-3)).toEqual([`${parent.id} parent`, `${child.id} child${index}`, '']);
  }
  expect(new Set(seen.map(([random]) => random)).size).toBe(9);
  expect(new Set(seen.map(([, machine]) => machine)).size).toBe(9);
});

test('a hook that fails takes the children with it, and spares the parent', async () => {
  const parent = await create(host, from);
  await parent.files.write('/etc/vmfork/after-fork', '#!/bin/sh\necho no licence; exit 3\n');
  await expect(parent.fork()).rejects.toMatchObject({
    code: 'HOOK_FAILED',
    exitCode: 3,
    output: 'no licence\n',
  });
  expect(host.vms.list()).toEqual([parent.vm]);
  expect(await sh(parent, 'echo alive')).toBe('alive');
});

test('a mapped child forks by copy, and reads the root on pmem as a lazy one does', async () => {
  const mapped = await create(host, from, { memory: 'mapped' });
  await mapped.files.write('/note', 'from the mapped one');
  await using fork = await mapped.fork();
  expect(fork).toMatchObject({ strategy: 'copy', memory: 'lazy' });
  const [lazy] = fork.children;
  expect(await lazy.files.read('/note')).toBe('from the mapped one');

  // No guest has read this file yet. Its package's own checksum is the witness.
  const sums = await lazy.files.read('/var/lib/dpkg/info/perl-base.md5sums');
  const expected = /^(\w+) +usr\/bin\/perl$/m.exec(sums)?.[1];
  const cachedKiB = async (box: Sandbox) =>
    Number(/^Cached: +(\d+)/m.exec(await sh(box, 'cat /proc/meminfo'))?.[1]);
  for (const box of [lazy, mapped]) {
    const before = await cachedKiB(box);
    expect(await sh(box, 'md5sum /usr/bin/perl')).toBe(`${expected}  /usr/bin/perl`);
    expect((await cachedKiB(box)) - before).toBeLessThan(500);
  }
});
