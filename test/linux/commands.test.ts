// What the agent's tests on the host cannot show: users, terminals and ports in a real guest, and across a fork.
import { createHash, randomBytes } from 'node:crypto';
import { get as request } from 'node:http';
import { text } from 'node:stream/consumers';
import { beforeAll, expect, test, vi } from 'vitest';
import type { Host } from 'vmfork';
import { CommandExitError, Sandbox } from 'vmfork/sandbox';
import { guestTimeoutMs } from './fixtures.js';
import { debian, openHost, patient, sh } from './sandboxes.js';

const eventually = { timeout: guestTimeoutMs, interval: 100 };
let host: Host;
let box: Sandbox;
beforeAll(async () => {
  host = await openHost();
  box = await Sandbox.create(host, await debian(host));
  return () => host.close();
});

test('a command gets its user, directory, envs and input, and its failure is its own', async () => {
  const options = { user: 'nobody', cwd: '/var', envs: { WORD: 'a b' }, stdin: 'typed', ...patient };
  const failing = box.commands.run('read -r line; echo "$UID $PWD $WORD $line"; : >/etc/mine', options);
  await expect(failing).rejects.toBeInstanceOf(CommandExitError);
  await expect(failing).rejects.toMatchObject({
    exitCode: 1,
    stdout: '65534 /var a b typed\n',
    stderr: expect.stringContaining('Permission denied'),
  });
});

test('a time-out and a kill end all that a command started, in whatever group or session', async () => {
  const script = 'setsid sleep 887 & timeout 999 sleep 889 | (echo started; tail)';
  const started = () => sh(box, 'grep -hxE "sleep|tail|timeout" /proc/[0-9]*/comm 2>/dev/null | sort');
  await using killed = await box.commands.run(['sh', '-c', script], { background: true, timeoutMs: 0 });
  await vi.waitFor(async () => expect(await started()).toBe('sleep\nsleep\ntail\ntimeout'), eventually);
  expect(await killed.kill()).toBe(true);
  await expect(box.commands.run(['sh', '-c', script], { timeoutMs: 2000 })).rejects.toMatchObject({
    code: 'TIMEOUT',
  });
  await vi.waitFor(
    async () => expect([await started(), await box.commands.list()]).toEqual(['', []]),
    eventually,
  );
  expect(await sh(box, 'cd /sys/fs/cgroup/commands; set -- [0-9]*; echo $#')).toBe('1');
});

test('the guest is set up as a container is', async () => {
  const script = `import _socket as s, os, resource
s.socket().bind(("0.0.0.0", 80)); s.socket(s.AF_INET, s.SOCK_DGRAM, 1)
print(os.getcwd(), os.getgid(), os.environ["HOSTNAME"], os.readlink("/etc/mtab"), resource.getrlimit(resource.RLIMIT_NPROC))
print(*map(os.path.ismount, ["/run", "/tmp", "/dev/shm", "/dev/mqueue"]), os.path.exists("/.dockerenv"))`;
  const { stdout } = await box.commands.run(['python3', '-ISc', script], { user: '1001', ...patient });
  expect(stdout).toBe(`/ 0 ${box.id} /proc/mounts (-1, -1)\nFalse False True True True\n`);
  await expect(box.files.read('/etc/shadow', { user: 'nobody' })).rejects.toMatchObject({
    code: 'PERMISSION_DENIED',
  });
});

test('a kill for lack of memory is named in the result, and counted in the metrics', async () => {
  const before = await box.metrics();
  // It is the first to go, so the kernel need not be run out of memory slowly.
  const script = 'echo 1000 >/proc/self/oom_score_adj; echo f >/proc/sysrq-trigger; sleep 999';
  await expect(sh(box, `head -c 4000000 /dev/zero >/written; exec sh -c '${script}'`)).rejects.toMatchObject({
    ...{ exitCode: 137, outOfMemory: true, oomKills: 1 },
    message: expect.stringContaining('out of memory'),
  });
  await expect(sh(box, 'kill -9 $$')).rejects.not.toHaveProperty('outOfMemory');
  const after = await box.metrics();
  expect(after.oomKills - before.oomKills).toBe(1);
  expect(after.cpuMs).toBeGreaterThan(before.cpuMs);
  expect((after.diskUsedBytes - before.diskUsedBytes) / 4e6).toBeCloseTo(1, 1);
  expect(after.diskTotalBytes / 2 ** 35).toBeCloseTo(1, 1);
  expect(after.memoryUsedBytes).toBeGreaterThan(2 ** 20);
  expect(after.memoryUsedBytes).toBeLessThan(after.memoryTotalBytes);
  expect(after.memoryTotalBytes).toBeLessThan(2 ** 28);
});

test('changesSince lists what was added, modified and removed, in the image and in earlier writes', async () => {
  await sh(box, 'mkdir /w; cd /w; echo 1 >same; echo 1 >edited; echo 1 >gone; rm /etc/issue');
  await using point = await box.checkpoint();
  await sh(
    box,
    `cd /w; echo 2 >edited; rm gone; mkdir new; : >new/file; : >brief; rm brief
    chmod 600 /etc/debian_version; echo back >/etc/issue; mv /etc/skel /etc/bones; rm /etc/bones/.bash*`,
  );
  const changes = await box.changesSince(point);
  expect(changes.map(({ change, type, path }) => `${change} ${type} ${path}`)).toEqual([
    ...['added dir /etc/bones', 'added file /etc/bones/.profile', 'modified file /etc/debian_version'],
    ...['added file /etc/issue', 'removed dir /etc/skel', 'removed file /etc/skel/.bash_logout'],
    ...['removed file /etc/skel/.bashrc', 'removed file /etc/skel/.profile'],
    ...['modified file /w/edited', 'removed file /w/gone', 'added dir /w/new', 'added file /w/new/file'],
  ]);
  expect(host.vms.list()).toEqual([box.vm]);
});

test('odd names stay text, and files of the read-only image can be moved and removed', async () => {
  const name = `-rf 'a' "b" $(reboot)\n*`;
  await box.files.write(`/odd/${name}`, name, { owner: 'nobody' });
  expect(await box.files.list('/odd')).toMatchObject([{ name, owner: 'nobody' }]);
  expect((await box.commands.run(['cat', '--', name], { cwd: '/odd', ...patient })).stdout).toBe(name);

  await box.files.rename('/etc/apt', '/etc/moved');
  expect(await box.files.exists('/etc/moved/apt.conf.d')).toBe(true);
  await box.files.remove('/etc/moved');
  expect([await box.files.exists('/etc/apt'), await box.files.exists('/etc/moved')]).toEqual([false, false]);
});

test('a large file goes in and out whole while the sandbox is captured', async () => {
  const data = randomBytes(3 << 20);
  async function* interrupted() {
    yield data.subarray(0, 1 << 20);
    await (await box.checkpoint()).close();
    yield data.subarray(1 << 20);
  }
  await box.files.write('/large', interrupted());
  const hash = createHash('md5');
  for await (const chunk of await box.files.read('/large', { format: 'stream' })) hash.update(chunk);
  expect(hash.digest('hex')).toBe(createHash('md5').update(data).digest('hex'));
  await box.files.remove('/large');
});

test('endless output ends at the limit, and the sandbox goes on', async () => {
  const flood = box.commands.run(['yes'], { maxOutputBytes: 200_000, ...patient });
  await expect(flood).rejects.toMatchObject({ code: 'RESOURCE_LIMIT' });
  await vi.waitFor(async () => expect(await box.commands.list()).toEqual([]), eventually);
});

test("a terminal has a size and job control, and its shell's state goes on in a child", async () => {
  const screens = { parent: '', child: '' };
  const showOn = (name: keyof typeof screens) => (bytes: Uint8Array) => {
    screens[name] += Buffer.from(bytes);
  };
  const shows = (name: keyof typeof screens, text: string) =>
    vi.waitFor(() => expect(screens[name]).toContain(text), eventually);
  await using shell = await box.pty.create({ cols: 100, rows: 30, onData: showOn('parent'), timeoutMs: 0 });
  await box.pty.sendInput(shell.pid, 'n=$((6*7)); stty size; sh -c \'echo wait"ing"; exec sleep 999\'\n');
  await shows('parent', 'waiting');
  expect(screens.parent).toContain('30 100');

  await using fork = await box.fork();
  const { pty } = fork.children[0];
  const inherited = await pty.connect(shell.pid, { onData: showOn('child'), timeoutMs: 0 });
  await pty.resize(shell.pid, { cols: 50, rows: 20 });
  await pty.sendInput(shell.pid, '\x03');
  await shows('child', '# ');
  await pty.sendInput(shell.pid, 'stty size; exit $n\n');
  await expect(inherited.wait()).rejects.toMatchObject({ exitCode: 42 });
  expect(screens.child).toContain('20 50');
  expect(shell.exitCode).toBeUndefined();
});

test('getHost reaches a server in each sandbox, with the network off', async () => {
  expect(await sh(box, 'echo /sys/class/net/*')).toBe('/sys/class/net/lo');
  const server = `import _socket as s
l = s.socket(s.AF_INET6); l.bind(("::1", 8000)); l.listen(); print("up", flush=True)
while True:
    c = s.socket(fileno=l._accept()[0]); c.recv(4096)
    c.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + s.gethostname().encode()); c.close()`;
  await using running = await box.commands.run(['python3', '-ISc', server], {
    background: true,
    timeoutMs: 0,
  });
  await vi.waitFor(() => expect(running.stdout + running.stderr).toBe('up\n'), eventually);
  const get = (address: string) =>
    new Promise((resolve, reject) => {
      request(`http://${address}/`, { agent: false }, (reply) => resolve(text(reply))).on('error', reject);
    });

  const fork = await box.fork();
  const [child] = fork.children;
  const addresses = [await box.getHost(8000), await child.getHost(8000)];
  expect([await get(addresses[0]), await get(addresses[1])]).toEqual([box.id, child.id]);
  await expect(get(await box.getHost(8001))).rejects.toMatchObject({ code: 'ECONNRESET' });
  await fork.close();
  await expect(get(addresses[1])).rejects.toThrow();
});
