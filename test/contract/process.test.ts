import { spawn, spawnSync } from 'node:child_process';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { benches, titleOf } from './by-hand.js';
import { boot, configure, eventually, instanceStart, scratchDir, snapshot, start } from './steps.js';

for (const bench of benches) {
  const { binary } = bench;
  const run = (...args) => spawnSync(binary, args, { cwd: scratchDir(), encoding: 'utf8', timeout: 60_000 });
  const firstLine = (...args) => run(...args).stdout.split('\n')[0];

  describe.skipIf(bench.skip)(`the process of ${titleOf(bench)}`, () => {
    test('prints the version that its API reports', async () => {
      const vm = await start(binary, { args: ['--id', 'my-vm', '--no-seccomp', '--level', 'Warn'] });
      const version = /^Firecracker v(\d+\.\d+\.\d+.*)$/.exec(firstLine('--version'))?.[1];
      expect(await vm.must('GET', '/version')).toEqual({ firecracker_version: version });
      expect(await vm.must('GET', '/')).toEqual({
        app_name: 'Firecracker',
        id: 'my-vm',
        state: 'Not started',
        vmm_version: version,
      });
    });

    test('prints the format of its snapshots', async () => {
      const files = await snapshot(await boot(binary), 'Full');
      expect(firstLine('--snapshot-version')).toMatch(/^v\d+\.0\.0$/);
      expect(firstLine('--describe-snapshot', files.snapshot_path)).toBe(firstLine('--snapshot-version'));
    });

    test('has an exit code for each way to start it wrongly', () => {
      const taken = join(scratchDir(), 'taken');
      writeFileSync(taken, '');
      expect(run('--api-sock', 'api.sock', '--nonsense').status).toBe(153);
      expect(run('--api-sock').status).toBe(153);
      expect(run('--api-sock', 'api.sock', '--level', 'loud').status).toBe(152);
      expect(run('--api-sock', 'x'.repeat(108)).status).toBe(1);
      expect(run('--api-sock', taken)).toMatchObject({ status: 1, stderr: expect.stringContaining(taken) });
    });

    test.for([
      ['SIGHUP', { code: 156, signal: null }],
      ['SIGBUS', { code: 149, signal: null }],
      ['SIGTERM', { code: null, signal: 'SIGTERM' }],
    ] as const)('ends on %s, and leaves its socket behind', async ([signal, exit]) => {
      const vm = await start(binary);
      await vm.must('GET', '/');
      process.kill(vm.pid, signal);
      expect(await vm.exited).toEqual(exit);
      expect(existsSync(vm.apiSocket)).toBe(true);
    });

    test('logs to stdout unless it is given a file', async () => {
      const child = spawn(binary, ['--api-sock', 'api.sock'], { cwd: scratchDir() });
      onTestFinished(() => void child.kill('SIGKILL'));
      let printed = '';
      child.stdout.on('data', (chunk) => (printed += chunk));
      await eventually(() => expect(printed).toContain('Running Firecracker'));

      const vm = await start(binary);
      expect(readFileSync(join(vm.dir, 'log'), 'utf8')).toContain('Running Firecracker');
      expect(vm.console.read()).toBeNull();
    });

    test('moves its log and its console to files on request', async () => {
      const vm = await start(binary);
      for (const name of ['other-log', 'serial']) writeFileSync(join(vm.dir, name), '');
      await vm.must('PUT', '/logger', { log_path: 'other-log', level: 'Info' });
      await vm.must('PUT', '/serial', { serial_out_path: 'serial' });
      await configure(vm);
      await vm.must('PUT', '/actions', instanceStart);
      await eventually(() => expect(readFileSync(join(vm.dir, 'serial'), 'utf8')).toBe('probe ready\n'));
      expect(readFileSync(join(vm.dir, 'other-log'), 'utf8')).toContain('InstanceStart');
    });
  });
}
