import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import type { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';
import { guestTimeoutMs } from './fixtures.js';
import { ask, startHolder } from './holder.js';
import { clockError, create, debian, inNewProcess, openHost, sh } from './sandboxes.js';

let host: Host;
let from: string;
beforeAll(async () => {
  host = await openHost();
  from = await debian(host);
  return () => host.close();
});

test('a suspended sandbox wakes in a new process, with its processes, files and name', async () => {
  const box = await Sandbox.create(host, from, { envs: { ROLE: 'sleeper' } });
  const pid = await startHolder(box, 1);
  await ask(box, pid, 'mark before');
  const log = await box.files.read('/hook.log');
  const open = await box.commands.connect(pid, { timeoutMs: 0 });
  await box.suspend();
  await expect(open.wait()).rejects.toMatchObject({ code: 'INVALID_STATE', reason: 'suspended' });

  const woken = (await inNewProcess('wake.mjs', host.dir, box.id, `${pid}`)) as { behindMs: number };
  expect(woken).toMatchObject({ marks: 'before,after\n', identity: `${box.id} sleeper\n`, log });
  expect(woken.behindMs).toBeLessThan(1000);
});

test("a parent's clock is right after a capture and a pause, and its open command waits", async () => {
  const box = await create(host, from);
  const open = await box.commands.run(['cat'], { background: true, stdin: true, timeoutMs: 0 });
  await (await box.checkpoint({ strategy: 'copy' })).close();
  expect(await clockError(box)).toBeLessThan(1000);

  // Through the Vm, no step of the Sandbox's own sets the clock.
  for (const pausable of [box, box.vm]) {
    await pausable.pause();
    await expect(box.commands.run('true')).rejects.toMatchObject({ code: 'INVALID_STATE', reason: 'paused' });
    await sleep(2500);
    await pausable.resume();
    expect(await clockError(box)).toBeLessThan(1000);
  }
  await open.sendStdin('still here');
  await open.closeStdin();
  expect((await open.wait()).stdout).toBe('still here');
});

test('a rollback brings back files and processes, but not the time or the random numbers', async () => {
  const box = await create(host, from);
  await box.files.write('/state', 'good');
  const old = await box.commands.run(['cat'], { background: true, stdin: true, timeoutMs: 0 });
  await using point = await box.checkpoint();
  const draw = () => sh(box, 'read -r id </proc/sys/kernel/random/uuid; echo $id');
  const drawn = [await draw()];
  await box.files.write('/state', 'broken');
  await old.kill();
  const later = await box.commands.run(['sleep', '999'], { background: true, timeoutMs: 0 });
  const { id, pid } = box;

  for (let round = 0; round < 2; round++) {
    await box.rollback(point);
    drawn.push(await draw());
  }
  await expect(later.wait()).rejects.toMatchObject({ code: 'INVALID_STATE', reason: 'rolled-back' });
  expect(new Set(drawn).size).toBe(3);
  expect(box.pid).not.toBe(pid);
  expect(await box.files.read('/etc/hostname')).toBe(`${id}\n`);
  expect(await box.files.read('/state')).toBe('good');
  expect(await box.commands.list()).toMatchObject([{ pid: old.pid, cmd: 'cat' }]);
  expect(await clockError(box)).toBeLessThan(1000);
});

test('a guest that floods its console and then reboots ends alone, and a panic is named', async () => {
  const parent = await create(host, from);
  const fork = await parent.fork();
  onTestFinished(() => fork.close());
  await fork.drained;
  const flood = ['sh', '-c', 'yes flood >/dev/console'];
  const open = await parent.commands.run(flood, { background: true, timeoutMs: 0 });
  const hasFlooded = () => parent.console.recent().includes('flood\r\nflood');
  await vi.waitUntil(hasFlooded, { timeout: guestTimeoutMs / 4, interval: 100 });
  expect(await sh(fork.children[0], 'echo during')).toBe('during');

  await expect(sh(parent, 'echo b >/proc/sysrq-trigger')).rejects.toMatchObject({ reason: 'exited' });
  await expect(open.wait()).rejects.toMatchObject({ code: 'INVALID_STATE', reason: 'exited' });
  expect(await parent.exited).toMatchObject({ reason: 'exited' });
  const [child] = fork.children;
  expect(await sh(child, 'echo after')).toBe('after');

  await expect(sh(child, 'echo c >/proc/sysrq-trigger')).rejects.toMatchObject({ reason: 'exited' });
  const error = { code: 'GUEST_PANIC', message: expect.stringContaining('sysrq triggered crash') };
  expect(await child.exited).toMatchObject({ reason: 'failed', cause: 'panic', error });
  expect((await host.lineage.get(child.id)).ended).toMatchObject({ reason: 'failed', cause: 'panic' });
});
