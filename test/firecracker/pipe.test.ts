import { expect, test } from 'vitest';
import { simulator } from 'vmfork/testing';
import { runProgram } from '../vm/system.js';

test("a guest's console goes on while the host has no descriptor to spare", async () => {
  // On one CPU, JavaScript asks for the next chunk before the thread that reported the last has finished.
  const body = `import { execFileSync } from 'node:child_process';
    import { closeSync, openSync, readFileSync } from 'node:fs';
    const host = await open();
    const probe = new Probe(await boot(host), { timeoutMs: 10_000 });
    const [, cpu] = /Cpus_allowed_list:\\s*(\\d+)/.exec(readFileSync('/proc/self/status', 'utf8'));
    execFileSync('taskset', ['--all-tasks', '--cpu-list', '--pid', cpu, String(process.pid)]);
    const held = [];
    assert.throws(() => { for (;;) held.push(openSync('/dev/null')); });
    let answers = 0;
    for (; answers < 3000; answers++) await probe.ping();
    for (const fd of held) closeSync(fd);
    await host.close();
    report({ answers });`;
  expect(await runProgram(simulator, body, { under: ['prlimit', '--nofile=200'] })).toEqual({
    answers: 3000,
  });
});
