import { spawnSync } from 'node:child_process';
import { chmodSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { connect } from 'node:http2';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { serve as listen } from '../sandbox/agent/setup.js';
import { simulatedGuests, storeImage } from '../sandbox/simulated.js';
import { eventually, isAlive, linesOf, shell } from './setup.js';

const anyPort = ['--port', '0', '--no-limits'];

/** Resolves once it has printed its variables. */
async function serve(sh, args, env) {
  const server = sh.begin(['serve', ...anyPort, ...args], env);
  let stderr = '';
  server.child.stderr.on('data', (chunk) => (stderr += chunk));
  await eventually(() => server.printed() !== '' || server.child.exitCode !== null).toBe(true);
  expect(server.child.exitCode, stderr).toBeNull();
  const logs = () =>
    stderr
      .split('\n')
      .slice(0, -1)
      .map((line) => JSON.parse(line));
  const gateways = () => logs().flatMap(({ gatewayPid }) => gatewayPid ?? []);
  const stop = () => server.child.kill('SIGTERM') && server.done;
  return { ...server, logs, gateways, stop };
}

const access = ({ printed }) => {
  const { E2B_API_URL: apiUrl, E2B_SANDBOX_URL: sandboxUrl, E2B_API_KEY: apiKey } = JSON.parse(printed());
  return { apiUrl, sandboxUrl, apiKey, domain: 'localhost' };
};

const statusOf = async (url, key) =>
  (await fetch(`${url}/v2/templates`, { headers: { 'x-api-key': key } })).status;

test('sandboxes outlive a killed gateway and a restart, with their deadlines', async () => {
  const guests = await simulatedGuests();
  const sh = shell({ env: { VMFORK_FIRECRACKER: guests.binary } });
  await storeImage(sh.dir, guests.binary);
  const first = await serve(sh, ['--json']);
  const options = access(first);
  const box = await Sandbox.create('image', { ...options, timeoutMs: 3_600_000 });
  const { endAt } = await box.getInfo();
  const [{ pid }] = await sh.json('ls');

  process.kill(first.gateways()[0], 'SIGKILL');
  await eventually(() => first.logs().some(({ cause }) => cause === 'SIGKILL')).toBe(true);
  // This arrives while there is no gateway, and waits for the next.
  expect(await statusOf(options.apiUrl, options.apiKey)).toBe(200);
  const path = join(sh.home, 'note');
  await box.files.write(path, 'kept', { user: String(process.getuid()) });
  expect(await sh.json('ls')).toMatchObject([{ pid, state: 'running' }]);
  await sh.fails(4, new RegExp(`serves .* already.*kill ${first.child.pid}`), 'serve', ...anyPort);

  const { code, stderr } = await first.stop();
  expect(code).toBe(0);
  expect([pid, ...first.gateways()].map(isAlive)).toEqual([false, false, false]);
  for (const secret of [options.apiKey, readFileSync(join(sh.dir, 'gateway/secret'), 'utf8').trim()]) {
    expect(stderr).not.toContain(secret);
  }

  const second = await serve(sh, ['--json', '--port', new URL(options.apiUrl).port]);
  expect(access(second)).toEqual(options);
  expect(await sh.json('ls')).toMatchObject([{ state: 'suspended' }]);
  expect(await box.files.read(path, { user: String(process.getuid()) })).toBe('kept');
  expect(await box.getInfo()).toMatchObject({ state: 'running', endAt });
  await box.kill();
  await second.stop();
});

test("it makes a private key, and prints neither the environment's nor any into the journal", async () => {
  const sh = shell();
  const made = await serve(sh, ['--simulator']);
  const path = join(sh.dir, 'gateway/api-key');
  const key = readFileSync(path, 'utf8').trim();
  const [url] = /http:\/\/127\.0\.0\.1:\d+/.exec(made.printed());
  expect(linesOf(made.printed())).toEqual(
    [`E2B_API_URL=${url}`, `E2B_SANDBOX_URL=${url}`, `E2B_API_KEY=${key}`].map((pair) => `export ${pair}`),
  );
  expect([key, statSync(path).mode & 0o777]).toEqual([expect.stringMatching(/^e2b_[0-9a-f]{40}$/), 0o600]);
  expect([await statusOf(url, key), await statusOf(url, 'wrong')]).toEqual([200, 401]);
  made.child.kill('SIGKILL');
  await eventually(() => isAlive(made.gateways()[0])).toBe(false);

  const VMFORK_API_KEY = 'a-key-from-the-environment';
  const given = await serve(sh, ['--simulator'], { VMFORK_API_KEY });
  const [other] = /http:\S+/.exec(given.printed());
  expect([await statusOf(other, VMFORK_API_KEY), await statusOf(other, key)]).toEqual([200, 401]);
  expect(readFileSync(`/proc/${given.gateways()[0]}/environ`, 'utf8')).not.toContain(VMFORK_API_KEY);
  const { stdout, stderr } = await given.stop();
  expect(stdout).toContain('export E2B_API_KEY="$VMFORK_API_KEY"');
  expect(stdout + stderr).not.toContain(VMFORK_API_KEY);

  const preload = join(sh.home, 'as-under-systemd.cjs');
  writeFileSync(
    preload,
    "const { dev, ino } = require('fs').fstatSync(1, { bigint: true }); process.env.JOURNAL_STREAM = dev + ':' + ino;",
  );
  const unit = await serve(sh, ['--simulator'], { NODE_OPTIONS: `--require ${preload}` });
  expect(linesOf((await unit.stop()).stdout).at(-1)).toBe(`export E2B_API_KEY="$(cat ${path})"`);

  chmodSync(path, 0o644);
  await sh.fails(5, /mode 600/, '--simulator', 'serve', ...anyPort);
});

const noOpenssl = spawnSync('openssl', ['version']).status === 0 ? '' : ' (skipped: openssl is not on PATH)';

test.skipIf(noOpenssl)(`with a certificate it speaks HTTP/2, on every connection${noOpenssl}`, async () => {
  const sh = shell();
  const request =
    'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem';
  const names = ['-subj', '/CN=test', '-addext', 'subjectAltName=IP:127.0.0.1'];
  spawnSync('openssl', [...request.split(' '), ...names], { cwd: sh.home });
  const server = await serve(sh, ['--simulator', '--json', '--tls-cert', 'cert.pem', '--tls-key', 'key.pem']);
  const { apiUrl, apiKey } = access(server);
  const ca = readFileSync(join(sh.home, 'cert.pem'));
  const ask = () =>
    new Promise((resolve, reject) => {
      const session = connect(apiUrl, { ca }).on('error', reject);
      session.request({ ':path': '/v2/templates', 'x-api-key': apiKey }).on('response', (headers) => {
        resolve(headers[':status']);
        session.destroy();
      });
    });
  expect(await Promise.all(Array.from({ length: 8 }, ask))).toEqual(Array(8).fill(200));
  process.kill(server.gateways()[0], 'SIGKILL');
  await eventually(() => server.logs().some(({ cause }) => cause === 'SIGKILL')).toBe(true);
  expect(await ask()).toBe(200);
  await server.stop();
  await sh.fails(7, /in PEM/, 'serve', '--tls-cert', 'key.pem', '--tls-key', 'key.pem');
});

test('a wrong option or a taken port ends it at once', async () => {
  const { fails, run } = shell();
  const { port } = await listen(() => {}, { port: 0 });
  const weak = await run(['serve'], { env: { VMFORK_API_KEY: 'short' } });
  expect(weak).toMatchObject({ code: 2, stderr: expect.stringMatching('VMFORK_API_KEY must have 16') });
  await Promise.all([
    fails(2, /go together/, 'serve', '--tls-cert', 'cert.pem'),
    fails(2, /name=path/, 'serve', '--image', 'debian'),
    fails(2, /Give an address/, 'serve', '--host', ''),
    fails(3, /absent\.tar/, 'serve', '--image', 'debian=absent.tar'),
    fails(4, /is in use\. Give another --port/, '--simulator', 'serve', ...anyPort, '--port', String(port)),
  ]);
});
