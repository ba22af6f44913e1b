// The library runs in somebody else's process. `runProgram` also checks that it prints nothing and lets it end.
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { childPids, eventually, expectSeeds, isAlive, onEachBench, openHost, sumOf } from './setup.js';
import { moduleOf, runProgram, startProgram } from './system.js';

/** Leaves VMs of each kind, a pool and a drain behind. */
const busyHost = `
  const host = await open({ pool: 2 });
  const vm = await boot(host, { memoryMiB: 64 });
  await vm.snapshot({ name: 'kept' });
  await vm.fork({ memory: 'mapped' });
  await boot(host, { ready: undefined });
  await new Probe(vm).fill({ offsetMiB: 1, seed: 2 });
  await host.warm({ count: 4 });
  await vm.fork({ count: 2 });`;

onEachBench((binary) => {
  test('it installs no signal handlers, and an open host without VMs lets the process end', async () => {
    const { before, after } = await runProgram(
      binary,
      `import { readFileSync } from 'node:fs';
      const handlers = () => [
        readFileSync('/proc/self/status', 'utf8').match(/^Sig(Blk|Ign|Cgt):.*/gm),
        process.eventNames().filter((name) => /^SIG|^un(caught|handled)/.test(String(name))),
      ];
      const before = handlers();
      ${busyHost}
      report({ before, after: handlers() });
      await vm.checkpoint();
      await vm.suspend();
      for (const other of host.vms.list()) await other.close();`,
    );
    expect(after).toEqual(before);
  });

  test('a running VM keeps the process alive until it ends', async () => {
    const ending = await runProgram(
      binary,
      `const vm = await boot(await open());
      setTimeout(() => process.kill(vm.pid, 'SIGKILL'), 200).unref();
      report(await vm.exited);`,
    );
    expect(ending).toEqual({ reason: 'exited', signal: 'SIGKILL' });
  });

  test('work that grows with memory stays off the event loop', async () => {
    // CPU time, which load on the machine does not change.
    const { longestTurn, total } = await runProgram(
      binary,
      `import { readFileSync } from 'node:fs';
      const ownTime = () => Number.parseInt(readFileSync('/proc/thread-self/schedstat', 'utf8'), 10) / 1000;
      const host = await open();
      const vm = await boot(host, { memoryMiB: 256 });
      await new Probe(vm).fill({ seed: 2 });
      let [last, longestTurn] = [ownTime(), 0];
      const timer = setInterval(() => {
        const now = ownTime();
        [last, longestTurn] = [now, Math.max(longestTurn, now - last)];
      }, 1);
      const start = process.cpuUsage();
      const fork = await vm.fork({ count: 4 });
      await host.restore(fork.snapshot, { memory: 'mapped' });
      await host.snapshots.export(fork.snapshot, 'exported');
      await fork.close();
      await vm.kill();
      const { user, system } = process.cpuUsage(start);
      await host.close();
      clearInterval(timer);
      report({ longestTurn, total: user + system });`,
    );
    expect(longestTurn).toBeLessThan(total / 8);
  });

  test('what a listener throws is uncaught, and does not fail the call', async () => {
    const result = await runProgram(
      binary,
      `const uncaught = [];
      process.on('uncaughtException', ({ message }) => uncaught.push(message));
      const host = await open();
      const vm = await boot(host);
      for (const name of ['checkpoint', 'start', 'fork']) host.on(name, () => assert.fail(name));
      const sum = await checksum((await vm.fork()).children[0]);
      await host.close();
      report({ sum, uncaught });`,
    );
    expect(result).toEqual({ sum: sumOf(1), uncaught: ['checkpoint', 'start', 'fork'] });
  });

  test('worker threads fork side by side, and ending one kills its VMs alone', async () => {
    const worker = moduleOf(`import { parentPort } from 'node:worker_threads';
      ${busyHost}
      parentPort.postMessage(host.vms.list().map(({ pid }) => pid));
      parentPort.once('message', async () => {
        parentPort.postMessage(await checksum((await vm.fork()).children[0]));
        await host.close();
      });`);
    const program = startProgram(
      binary,
      `import { once } from 'node:events';
      import { writeFileSync } from 'node:fs';
      import { Worker } from 'node:worker_threads';
      writeFileSync('worker.mjs', ${JSON.stringify(worker.replace("name: 'kept'", ''))});
      const workers = [new Worker('./worker.mjs'), new Worker('./worker.mjs')];
      const pids = await Promise.all(workers.map(async (worker) => (await once(worker, 'message'))[0]));
      await workers[0].terminate();
      report(pids);
      await once(process.stdin.resume(), 'end');
      workers[1].postMessage('fork');
      report((await once(workers[1], 'message'))[0]);`,
    );
    const [ended, others] = await program.next();
    await eventually(() => expect(ended.filter(isAlive)).toEqual([]));
    expect(others.filter(isAlive)).toHaveLength(5);
    program.child.stdin.end();
    expect([await program.next(), await program.exited, await program.stderr]).toEqual([
      sumOf(1),
      [0, null],
      '',
    ]);
  });

  test.each([
    ['process.exit()', 'process.exit(7)', [7, null]],
    ['an uncaught exception', "throw new Error('mine')", [1, null]],
    ['SIGTERM', "process.kill(process.pid, 'SIGTERM')", [null, 'SIGTERM']],
    ['SIGKILL', "process.kill(process.pid, 'SIGKILL')", [null, 'SIGKILL']],
  ])('after %s no VM is left, and the next host clears the leftovers', async (_, ending, status) => {
    const body = `${busyHost} report(vm.id); process.stdin.once('data', () => { ${ending} });`;
    const { child, next, exited, home, dir } = startProgram(binary, body);
    const id = await next();
    const pids = childPids(child.pid);
    expect(pids.length).toBeGreaterThanOrEqual(7);
    child.stdin.write('end');
    expect(await exited).toEqual(status);
    await eventually(() => expect(pids.filter(isAlive)).toEqual([]));

    const leftovers = () =>
      [join(dir, 'scratch'), join(home, `vmfork-${process.geteuid()}`)].flatMap((each) => readdirSync(each));
    expect(leftovers()).toHaveLength(2);
    vi.stubEnv('VMFORK_RUN_DIR', home);
    const host = await openHost(binary, { dir }).finally(() => vi.unstubAllEnvs());
    expect((await host.lineage.get(id)).ended).toMatchObject({ reason: 'lost' });
    await expectSeeds((await host.restore('kept')).children[0], 1);
    await host.close();
    expect(leftovers()).toEqual([]);
  });
});
