// The examples with a network or a port, between namespaces of their own. The VMs are simulated.
import { existsSync, readFileSync } from 'node:fs';
import { describe, expect, onTestFinished, test } from 'vitest';
import { hostAddress, Lab, skip, titled } from '../network/lab/lab.js';
import { works } from '../vm/setup.js';
import type { Block } from './pages.js';
import { prepared } from './prepared.js';
import { type RunOptions, runExample } from './run.js';
import { onHost } from './services.js';
import { makeStage } from './stage.js';

const targets = {
  machine: '203.0.113.7:443',
  database: '10.1.2.3:5432',
  github: 'github.com:443',
  api: 'api.example.com:443',
};

// On cgroup v2, limits move the processes of this cgroup, so they wait to be asked for.
const canLimit = existsSync('/sys/fs/cgroup/cgroup.controllers')
  ? process.env.VMFORK_TEST_CGROUPS
  : ['cpu', 'memory', 'pids'].every((name) => works('test', '-w', `/sys/fs/cgroup/${name}`));
const noLimits = canLimit
  ? ''
  : ' (skipped: it needs cgroup v1, or VMFORK_TEST_CGROUPS=1 in a delegated cgroup)';

/** Gives the targets that a guest reaches at each report of its VM's process id. */
async function reachedIn(block: Block, options: RunOptions): Promise<string[][]> {
  const lab = await Lab.open(['203.0.113.7', '203.0.113.8', '203.0.113.9', '10.1.2.3']);
  onTestFinished(() => lab[Symbol.asyncDispose]());
  await Promise.all([
    lab.internet.serve('internet', '0.0.0.0:443', '0.0.0.0:5432'),
    lab.host.serveNames('127.0.0.53', { 'github.com': ['203.0.113.8'], 'api.example.com': ['203.0.113.9'] }),
  ]);
  const reached: string[][] = [];
  let guest: Awaited<ReturnType<Lab['guest']>>;
  await runExample(await makeStage(), block, {
    ...options,
    under: await onHost(lab.host),
    async onReport(pid) {
      guest ??= await lab.guest(`/proc/${pid}/ns/net`);
      const answers = await guest.ask(...Object.values(targets).map((target) => `tcp ${target}`));
      reached.push(Object.keys(targets).filter((_, index) => answers[index] === `internet ${hostAddress}`));
      await options.onReport?.(pid);
    },
  });
  return reached;
}

const afterEachChange = {
  before: `const vm = await host.boot({ ...options, network: true });
    const setNetwork = vm.setNetwork.bind(vm);
    vm.setNetwork = (rules) => setNetwork(rules).then(() => prelude.report(vm.pid));`,
};

describe.skipIf(skip)(titled('on a host of their own'), () => {
  test.skipIf(noLimits)(`${prepared.limits.place} gives the internet and a cgroup${noLimits}`, async () => {
    const reached = await reachedIn(prepared.limits, {
      after: 'await prelude.report(vm.pid);',
      onReport: (pid) => expect(readFileSync(`/proc/${pid}/cgroup`, 'utf8')).toMatch(/vmfork-\d/),
    });
    expect(reached).toEqual([['machine', 'github', 'api']]);
  });

  test(`${prepared.rules.place} opens what each line says`, async () => {
    expect(await reachedIn(prepared.rules, afterEachChange)).toEqual([
      ['machine', 'database', 'github', 'api'],
      ['github'],
      ['machine'],
    ]);
  });

  test(`${prepared.changedRules.place} narrows, closes and opens the network`, async () => {
    expect(await reachedIn(prepared.changedRules, afterEachChange)).toEqual([
      ['api'],
      [],
      ['machine', 'github', 'api'],
    ]);
  });

  test(`${prepared.port.place} reaches a server in the sandbox`, async () => {
    await using lab = await Lab.open();
    const server = `require('http').createServer((_, reply) => reply.end('hello')).listen(8000, '127.0.0.1', () => console.log())`;
    const { reports } = await runExample(await makeStage(), prepared.port, {
      under: await onHost(lab.host),
      before: `const job = await new Promise((resolve) => {
          const started = box.commands.run([process.execPath, '-e', "${server}"], {
            background: true,
            onStdout: () => resolve(started),
          });
        });`,
      after: 'await prelude.report(await response.text()); await job.kill();',
    });
    expect(reports).toEqual(['hello']);
  });
});
