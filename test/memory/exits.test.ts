import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { copyFileSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { afterAll, describe, expect, onTestFinished, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { start } from '../contract/steps.js';
import { expectGuest, expectKilled, firstInstant } from './family.js';
import { memoryFile, scratchDir } from './setup.js';

const script = fileURLToPath(new URL('life-cycle.js', import.meta.url));
const endings = ['an empty event loop', 'process.exit()', 'SIGKILL', 'worker.terminate()', 'collection'];
const stages = [
  { stage: 'opening', vmCount: 0, isServing: false },
  { stage: 'copying', vmCount: 0, isServing: false },
  { stage: 'viewing', vmCount: 0, isServing: false },
  { stage: 'shaking hands', vmCount: 0, isServing: true },
  { stage: 'serving', vmCount: 1, isServing: true },
  { stage: 'freezing', vmCount: 1, isServing: true },
  { stage: 'draining', vmCount: 2, isServing: true },
  { stage: 'drained', vmCount: 2, isServing: true },
  { stage: 'closing', vmCount: 2, isServing: true },
];

const shared = mkdtempSync(join(tmpdir(), 'vmfork-exits-'));
const files = { vmstate: join(shared, 'vmstate'), memoryPath: join(shared, 'memory') };
afterAll(() => rmSync(shared, { recursive: true }));

let model: Buffer | undefined;
async function prepareOnce(): Promise<Buffer> {
  if (model) return model;
  const first = await firstInstant(simulator);
  for (const [name, path] of Object.entries(files)) copyFileSync(first[name], path);
  model = first.model;
  return model;
}

// What is at stake is our own teardown, which is the same for either program, so the quicker one serves.
describe.each(endings)('%s', (ending) => {
  test.each(stages)('while $stage is clean, and no VM outlives the engine', async (row) => {
    const model = await prepareOnce();
    const vms = await Promise.all(Array.from({ length: row.vmCount }, () => start(simulator)));
    const dir = scratchDir();
    const plan = { ...row, ...files, ending, dir, apiSockets: vms.map(({ apiSocket }) => apiSocket) };
    const child = spawn(process.execPath, ['--expose-gc', script, JSON.stringify(plan)]);
    onTestFinished(() => void child.kill('SIGKILL'));
    const exited = once(child, 'exit');
    const complaints = text(child.stderr);

    if (ending === 'worker.terminate()' || ending === 'collection') {
      const printed = await Promise.race([once(child.stdout, 'data'), complaints]);
      expect(String(printed)).toBe('reached\n');
      if (ending === 'worker.terminate()' || row.stage === 'closing')
        await Promise.all(vms.map(expectKilled));
      else if (row.stage === 'freezing') expect((await vms[0].must('GET', '/'))?.state).toBe('Paused');
      else for (const vm of vms) await expectGuest({ ...vm, model });
      child.stdin.end();
    }
    expect(await complaints).toBe('');
    expect(await exited).toEqual(ending === 'SIGKILL' ? [null, 'SIGKILL'] : [0, null]);
    await Promise.all(vms.map(expectKilled));
    const named = ['uffd', 'child', 'vmstate', 'flat'];
    expect(readdirSync(dir).filter((name) => !named.includes(name))).toEqual([]);
  });
});

test('a worker that is terminated amid replies from the addon leaves none of their files open', () => {
  const scenario = fileURLToPath(new URL('terminate-amid-replies.js', import.meta.url));
  const printed = execFileSync(process.execPath, [scenario, memoryFile(1, [0, 1, 1])], {
    encoding: 'utf8',
    timeout: 100_000,
  });
  expect(printed).toBe('0\n');
});
