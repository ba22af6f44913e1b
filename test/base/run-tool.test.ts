import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import type { Readable } from 'node:stream';
import { expect, test, vi } from 'vitest';
import { findTool, runTool, streamTool } from '#lib/base/run-tool.js';

const tool = (program: string) => ({ program, debianPackage: `${program}-package` });
const sh = tool('sh');

async function printedPid(output: Readable): Promise<number> {
  return Number(String(await once(output, 'data')));
}

function isRunning(pid: number): boolean {
  try {
    return !readFileSync(`/proc/${pid}/stat`, 'utf8').includes(') Z ');
  } catch {
    return false;
  }
}

test('arguments stay text', async () => {
  const args = ['a b', '$(echo no)', "'", '"', 'x\ny', '-n', '*'];
  expect(await runTool(tool('printf'), ['%s|', ...args])).toBe(`${args.join('|')}|`);
});

test('a tool gets its input, directory and environment', async () => {
  const options = { input: 'in ', cwd: '/', env: { ADDED: 'yes' } };
  expect(await runTool(sh, ['-c', 'cat; echo "$PWD $ADDED"'], options)).toBe('in / yes\n');
});

test('a tool may ignore its input', async () => {
  expect(await runTool(tool('true'), [], { input: Buffer.alloc(2 ** 22) })).toBe('');
});

test('a missing tool names its package', async () => {
  await expect(findTool(tool('vmfork-absent'))).rejects.toMatchObject({
    code: 'TOOL_MISSING',
    message: expect.stringContaining('vmfork-absent-package'),
  });
});

test('a failure carries the exit code and the end of the complaint', async () => {
  const error = await runTool(sh, ['-c', 'seq 100000 >&2; exit 3']).catch((reason) => reason);
  expect(error).toMatchObject({ code: 'TOOL_FAILED', tool: 'sh', exitCode: 3 });
  expect(error.stderr).toMatch(/\n100000$/);
  expect(error.stderr.length).toBeLessThanOrEqual(4096);
});

test('a failure names the signal that killed the tool', async () => {
  await expect(runTool(sh, ['-c', 'kill -KILL $$'])).rejects.toMatchObject({ signal: 'SIGKILL' });
});

test('endless output stops the tool', async () => {
  await expect(runTool(tool('yes'), [])).rejects.toThrow(/printed more than/);
});

test('a reader that fails stops the tool, and its error is the result', async () => {
  let pid = 0;
  const running = streamTool(sh, ['-c', 'echo $$; exec sleep 600'], {}, async (output) => {
    pid = await printedPid(output);
    throw new Error('enough');
  });
  await expect(running).rejects.toThrow('enough');
  expect(isRunning(pid)).toBe(false);
});

test.for([
  ['a tool that ignores SIGINT', 'trap "" INT; echo $$; exec sleep 600', false],
  ["a wrapper's children", 'sleep 600 & echo $!; wait', true],
] as const)('an abort ends %s', async ([, script, ownProcessGroup]) => {
  const controller = new AbortController();
  let pid = 0;
  const running = streamTool(
    sh,
    ['-c', script],
    { signal: controller.signal, ownProcessGroup },
    async (output) => {
      pid = await printedPid(output);
      controller.abort();
    },
  );
  await expect(running).rejects.toMatchObject({ code: 'ABORTED' });
  await vi.waitFor(() => expect(isRunning(pid)).toBe(false), 30_000);
});

test('a signal that has already fired starts nothing', async () => {
  const read = vi.fn();
  await expect(streamTool(sh, [], { signal: AbortSignal.abort() }, read)).rejects.toMatchObject({
    code: 'ABORTED',
  });
  expect(read).not.toHaveBeenCalled();
});

test('a tool that outlasts its time limit is stopped', async () => {
  const stuck = runTool({ program: 'sleep', debianPackage: 'coreutils' }, ['600'], { timeoutMs: 20 });
  await expect(stuck).rejects.toMatchObject({ code: 'TIMEOUT', tool: 'sleep', timeoutMs: 20 });
});
