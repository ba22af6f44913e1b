import { expect, test } from 'vitest';
import { awkwardNames, digest, seededBytes } from '../sandbox/agent/setup.js';
import { eventually, isAlive, linesOf, noTerminal } from './setup.js';
import { withAgents } from './with-agent.js';

test('input, output and the exit code pass through byte for byte', async () => {
  const { run } = await withAgents('box');
  const input = seededBytes(1, 5_000_000);
  const { code, bytes, stderr } = await run(['exec', 'box', '-c', 'cat; printf oops >&2; exit 42'], {
    input,
  });
  expect([code, digest(bytes), stderr]).toEqual([42, digest(input), 'oops']);
});

test('words after -- reach the program as they are', async () => {
  const { ok } = await withAgents('box');
  const words = [...awkwardNames, '', '--', '--json', '--version', '-t', '--help'];
  expect(await ok('exec', 'box', '--', 'printf', '%s\\0', ...words)).toBe(`${words.join('\0')}\0`);
  expect(await ok('exec', 'box', 'echo', 'a  b')).toBe('a  b\n');
});

test('variables and the directory can be set', async () => {
  const { run } = await withAgents('box');
  const args = ['exec', '-e', 'A=x=1', '-e', 'MINE', '-w', '/', '-n', 'box', '-c', 'echo $A $MINE $PWD; cat'];
  expect((await run(args, { input: 'unread', env: { MINE: 'é' } })).stdout).toBe('x=1 é /\n');
});

test("its own failures have codes apart from the command's", async () => {
  const { fails } = await withAgents('box');
  await Promise.all([
    fails(127, /no-such-program/, 'exec', 'box', '--', 'no-such-program'),
    fails(127, /no-such-program/, 'exec', 'box', '--env', 'PATH=/root/bin', '--', 'no-such-program'),
    fails(126, /passwd/, 'exec', 'box', '--env', 'PATH=/root/bin:/etc', '--', 'passwd'),
    fails(126, /passwd/, 'exec', 'box', '--', '/etc/passwd'),
    fails(124, /TIMEOUT/, 'exec', '--timeout', '50ms', 'box', '--', 'sleep', '600'),
    fails(137, /^$/, 'exec', 'box', '-c', 'kill -9 $$'),
    fails(125, /no VM "bxo"/, 'exec', 'bxo', '--', 'true'),
    fails(125, /Give a command/, 'exec', 'box'),
    fails(125, /Name a VM/, 'exec', '--', 'ls'),
    fails(125, /Put -- before/, 'exec', 'box', 'ls', '-t'),
    fails(125, /Put -- before/, 'exec', 'box', 'python3', '--version'),
    fails(125, /Put -- before/, 'exec', 'box', 'sh', '-c', 'true'),
  ]);
});

test('several VMs each get the input, have their lines prefixed, and fail if any does', async () => {
  const { run, json } = await withAgents('try-1', 'try-2', 'try-10');
  const script = '[ $WHO = try-2 ] && { echo no >&2; exit 3; }; printf "$WHO "; wc -c; printf end';
  const { code, stdout, stderr } = await run(['exec', 'try-*', '-c', script], { input: Buffer.alloc(3e6) });
  expect(linesOf(stdout).sort()).toEqual([
    'try-1  | end',
    'try-1  | try-1 3000000',
    'try-10 | end',
    'try-10 | try-10 3000000',
  ]);
  expect([code, stderr]).toEqual([3, 'try-2  | no\nvmfork: try-2: exit code 3\n']);
  expect(await json('exec', 'try-2', 'try-1', '-c', 'echo $WHO')).toMatchObject([
    { name: 'try-2', exitCode: 0, stdout: 'try-2\n', stderr: '' },
    { name: 'try-1', exitCode: 0, stdout: 'try-1\n', stderr: '' },
  ]);
});

test('it ends with its command, although stdin stays open', async () => {
  const { begin } = await withAgents('box');
  const { child, done } = begin(['exec', 'box', '--', 'head', '-n1']);
  child.stdin.write('one\n');
  expect(await done).toMatchObject({ code: 0, stdout: 'one\n' });
});

test.each([
  ['Ctrl-C', (child) => child.kill('SIGINT'), 130],
  ['SIGKILL', (child) => child.kill('SIGKILL'), null],
  ['a reader that leaves', (child) => child.stdout.destroy(), 0],
])("%s ends the guest's command, even if it leaves its input unread", async (_name, end, code) => {
  const { begin } = await withAgents('box');
  const { child, printed, done } = begin(['exec', 'box', '-c', 'while echo $$; do sleep 0.05; done']);
  child.stdin.write(Buffer.alloc(2e7));
  await eventually(printed).toMatch(/^\d+\n/);
  end(child);
  expect(await done).toMatchObject({ code, stderr: '' });
  await eventually(() => isAlive(Number.parseInt(printed(), 10))).toBe(false);
});

test.skipIf(noTerminal)(
  `-t gives a terminal of the same size, and passes Ctrl-C on${noTerminal}`,
  async () => {
    const { onTerminal } = await withAgents('box');
    const script = 'trap "exit 9" INT; stty size; read line; echo "got $line"; while :; do sleep 0.05; done';
    const { child, printed, done } = onTerminal(['exec', '-it', 'box', '-c', script]);
    await eventually(printed).toContain('40 100');
    child.stdin.write('hello\r');
    await eventually(printed).toContain('got hello');
    child.stdin.write('\x03');
    expect((await done).code).toBe(9);
  },
);

test.skipIf(noTerminal)(`on a terminal, one of several guests cannot steer it${noTerminal}`, async () => {
  const { onTerminal } = await withAgents('a', 'b');
  const { stdout } = await onTerminal(['exec', 'a', 'b', '--', 'printf', '\\033[2J\\tx'], { NO_COLOR: '1' })
    .done;
  expect(stdout.split('\r\n').sort()).toEqual(['', 'a | \\u001b[2J\tx', 'b | \\u001b[2J\tx']);
});
