// One member of a batch that has just gone, or cannot be used, does not stop the others.
import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { Host } from 'vmfork';
import { probeGuest, simulator } from 'vmfork/testing';
import { eventually, linesOf, withProbe } from './setup.js';
import { withAgents } from './with-agent.js';

/** Forks box into box-1, box-2 and box-3, of which the second then ends by itself. */
async function withOneEnded() {
  const sh = await withProbe();
  const ids = linesOf(await sh.ok('fork', 'box', '-n', '3'));
  await sh.ok('send', 'box-2', '@endq');
  await eventually(sh.states).toHaveLength(3);
  return { ...sh, ids };
}

test.each([
  ['names', () => ['box-1', 'box-2', 'box-3']],
  ['the starts of ids', (ids) => ids.map((id) => id.slice(0, 11))],
  ['the lines of one word', (ids) => [ids.join('\n')]],
])('kill by %s leaves all of them gone', async (_, toWords) => {
  const { ok, states, ids } = await withOneEnded();
  expect(linesOf(await ok('kill', ...toWords(ids)))).toEqual(ids);
  expect(await states('--all')).toEqual(['box running', 'box-1 killed', 'box-2 exited', 'box-3 killed']);
});

test('kills that race all succeed, for running and suspended VMs', async () => {
  const { ok, states } = await withProbe();
  const ids = linesOf(await ok('fork', 'box', '-n', '6'));
  await ok('suspend', ...ids.slice(3));
  await Promise.all([1, 2, 3].map(() => ok('kill', ...ids)));
  expect(await states()).toEqual(['box running']);
});

test("kill spares another program's VM, and ends the rest", async () => {
  const { dir, run, states } = await withProbe();
  const host = await Host.open({ dir, firecracker: simulator, pool: 0 });
  onTestFinished(() => host.close());
  await host.lineage.get(await host.boot({ ...probeGuest, memoryMiB: 16, name: 'theirs' }));
  const { code, stderr } = await run(['kill', 'theirs', 'box']);
  expect([code, stderr]).toEqual([4, expect.stringContaining('runs in another program')]);
  expect(await states()).toEqual(['theirs elsewhere']);
});

test('suspend and start do the others, and name the one that they could not', async () => {
  const { run, states, ids } = await withOneEnded();
  const stdout = `${ids[0]}\n${ids[2]}\n`;
  const stderr = expect.stringMatching(/box-2 has ended \(exited\)/);
  expect(await run(['suspend', 'box-1', 'box-2', 'box-3'])).toMatchObject({ code: 3, stdout, stderr });
  expect(await states()).toEqual(['box running', 'box-1 suspended', 'box-3 suspended']);
  const woken = await run(['start', 'box-1', 'box-2', 'box', 'box-3']);
  expect(woken).toMatchObject({ code: 3, stdout, stderr });
  expect(woken.stderr).toContain('box is running already');
  expect(await states()).toEqual(['box running', 'box-1 running', 'box-3 running']);
});

test('exec and cp reach the others', async () => {
  const { home, guests, run, ok } = await withAgents('a', 'b', 'c', 'asleep');
  await ok('kill', 'b');
  await ok('suspend', 'asleep');
  const { code, stdout } = await run(['--json', 'exec', 'a', 'b', 'c', '-c', 'echo $WHO | tee $WHO']);
  expect([code, JSON.parse(stdout)]).toMatchObject([
    125,
    [{ stdout: 'a\n' }, { name: 'b', error: { code: 'NOT_FOUND' } }, { stdout: 'c\n' }],
  ]);

  writeFileSync(join(home, 'task'), '');
  expect(await run(['cp', 'task', '*:'])).toMatchObject({
    code: 4,
    stderr: expect.stringContaining('asleep is'),
  });
  expect([readdirSync(guests.a.work), readdirSync(guests.c.work)]).toEqual([
    ['a', 'task'],
    ['c', 'task'],
  ]);
  expect((await run(['cp', 'a:a', 'b:b', 'a:missing', 'c:c', 'out/'])).code).toBe(3);
  expect(readdirSync(join(home, 'out'))).toEqual(['a', 'c']);
});

test('snapshot verify and rm do the others, and never mistake a namesake for what has gone', async () => {
  const { run, ok, json } = await withProbe();
  const ids = [];
  for (const name of ['a', 'b', 'c', 'd']) ids.push((await ok('snapshot', 'create', 'box', name)).trim());
  await ok('snapshot', 'rm', 'b');
  expect(await run(['snapshot', 'verify', 'a', 'b', 'c'])).toMatchObject({
    code: 3,
    stdout: expect.stringMatching(/^ok +a\nok +c\n$/),
  });
  const { id } = await json('snapshot', 'create', 'box', 'd', '--replace');
  await ok('snapshot', 'rm', 'b', [ids[0], ids[2], ids[3]].join('\n'));
  expect(await json('snapshot', 'ls')).toMatchObject([{ id, name: 'd' }]);
});
