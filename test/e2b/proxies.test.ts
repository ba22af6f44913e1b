import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { connect } from 'node:http2';
import { get } from 'node:https';
import { connect as connectTcp } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { setImmediate } from 'node:timers/promises';
import { connect as connectTls } from 'node:tls';
import { Sandbox } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { routes } from '#lib/daemon/api/routes.js';
import { eventually, serve } from '../sandbox/agent/setup.js';
import {
  apiKey,
  envelope,
  guestHeaders,
  guestServer,
  makeCertificate,
  simulatedGateway,
  streamsIn,
  withKey,
} from './setup.js';

async function echoServer() {
  const echo = await guestServer(async (request, response) => {
    const { method, url, headers } = request;
    response.setHeader('content-type', 'application/json').setHeader('set-cookie', ['a=1', 'b=2']);
    response.end(JSON.stringify({ method, url, headers, body: await text(request) }));
  });
  echo.server.on('upgrade', ({ url }, socket) => {
    socket.on('error', () => {});
    if (url === '/refused') return socket.end('HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\nno');
    socket.write(
      'HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ok\r\n\r\nhi ',
    );
    socket.pipe(socket);
  });
  return echo.port;
}

const upgrade = { connection: 'Upgrade', upgrade: 'websocket' };

test("a guest's ports are reached by Host and by headers, with WebSocket and the traffic token", async () => {
  const {
    create,
    ask,
    send,
    client,
    openStreams,
    port: gatewayPort,
  } = await simulatedGateway({ limits: { portStreams: 1 } });
  const [port, box, second] = await Promise.all([echoServer(), create(), create()]);
  const host = box.getHost(port);
  const secrets = { ...withKey, authorization: `Bearer ${apiKey}`, 'x-access-token': box.envdAccessToken };
  const reply = await ask(
    'DELETE',
    '/v1/vms?a=%20',
    { host, ...secrets, 'transfer-encoding': 'chunked' },
    'body',
  );
  expect(reply.json).toMatchObject({ method: 'DELETE', url: '/v1/vms?a=%20', body: 'body' });
  expect(reply.json.headers).toEqual({ host, connection: 'close', 'transfer-encoding': 'chunked' });
  expect(reply.headers['set-cookie']).toEqual(['a=1', 'b=2']);
  const byHeaders = { 'e2b-sandbox-id': box.sandboxId, 'e2b-sandbox-port': port };
  expect(
    (await ask('GET', '/health', { ...byHeaders, 'x-api-key': 'its own' })).json.headers['x-api-key'],
  ).toBe('its own');

  for (const route of [{ host }, byHeaders]) {
    const [accepted, socket, head] = await once(send('GET', '/ws', { ...route, ...upgrade }), 'upgrade');
    expect(accepted.headers['sec-websocket-accept']).toBe('ok');
    expect((await ask('GET', '/', route)).status).toBe(429);
    expect(head + (await text(socket.end('there')))).toBe('hi there');
    await eventually(openStreams).toBe(0);
  }
  expect(await ask('GET', '/refused', { host, ...upgrade })).toMatchObject({ status: 403, text: 'no' });
  await eventually(openStreams).toBe(0);

  const closed = await guestServer(() => {});
  closed.server.close();
  const message = async (host) => (await ask('GET', '/', { host })).json;
  expect(await message(box.getHost(closed.port))).toEqual({
    code: 502,
    message: expect.stringContaining('port is not open'),
  });
  for (const answer of [
    '',
    'nonsense\r\n\r\n',
    'HTTP/1.1 099 Low\r\n\r\n',
    'HTTP/1.1 101 Up\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n',
  ]) {
    const odd = await serve((socket) => socket.once('data', () => socket.end(answer)), { port: 0 });
    expect((await message(box.getHost(odd.port))).message).toContain('no valid HTTP reply');
  }
  const silent = await guestServer(() => {});
  const eager = connectTcp(gatewayPort, '127.0.0.1');
  eager.write(
    `GET /health HTTP/1.1\r\nHost: ${second.getHost(silent.port)}\r\n\r\nGET / HTTP/1.1\r\nHost: ${box.getHost(silent.port)}\r\n\r\n`,
  );
  await eventually(openStreams).toBe(2);
  eager.destroy();
  await eventually(openStreams).toBe(0);
  expect((await ask('PUT', '/', { host, 'content-length': 2 ** 40 })).status).toBe(413);
  await box.kill();
  expect(await message(host)).toEqual({ code: 502, message: expect.stringContaining('was not found') });

  // biome-ignore lint/suspicious/noTemplateCurlyInString: it is E2B's placeholder
  const guarded = await create({ network: { allowPublicTraffic: false, maskRequestHost: 'inner:${PORT}' } });
  const [child] = await guarded.fork();
  const foreign = await Sandbox.connect((await client.call('restore', { from: 'image' })).vms[0].id);
  const visit = (whom, { trafficAccessToken = '' }, more = {}) =>
    ask('GET', '/', { host: whom.getHost(port), 'e2b-traffic-access-token': trafficAccessToken, ...more });
  for (const [whom, holder, more] of [
    [guarded, {}],
    [guarded, child],
    [child, guarded],
    [foreign, {}],
    [guarded, {}, upgrade],
  ]) {
    expect((await visit(whom, holder, more)).status).toBe(403);
  }
  expect((await visit(child, child)).json.headers).toEqual({ host: `inner:${port}`, connection: 'close' });
  expect((await visit(foreign, foreign)).status).toBe(200);
});

test("the daemon's API is passed on with the key, except for its local routes and headers", async () => {
  const { create, ask, send, work, openStreams } = await simulatedGateway();
  const vm = `/v1/vms/${(await create()).sandboxId}`;
  const bearer = { authorization: `Bearer ${apiKey}` };
  for (const headers of [{}, { 'x-api-key': 'wrong' }, { authorization: 'Bearer wrong' }]) {
    expect(await ask('GET', '/v1/vms', headers)).toMatchObject({
      status: 401,
      json: { error: { code: 'PERMISSION_DENIED' } },
    });
    expect((await ask('GET', '/metrics', headers)).status).toBe(401);
  }
  expect((await ask('GET', '/v1/openapi.json', bearer)).json.paths).toHaveProperty(['/v1/vms']);
  const ran = await ask(
    'POST',
    `${vm}/run`,
    { ...bearer, 'vmfork-version': 'other', 'vmfork-binary': '%' },
    { cmd: 'echo hi' },
  );
  expect(ran.json.stdout).toBe('hi\n');
  expect((await ask('POST', `${vm}/commands`, bearer, { cmd: 'true' })).text).toContain('"exit"');
  const [watch] = await once(send('GET', `${vm}/files/events?path=${work}`, bearer), 'response');
  await ask(
    'PUT',
    `${vm}/files?path=${work}/a`,
    { ...bearer, 'content-type': 'application/octet-stream' },
    'bytes',
  );
  expect(String(await once(watch, 'data'))).toContain('"create"');
  watch.destroy();
  expect((await ask('GET', `${vm}/files?path=${work}/a`, bearer)).text).toBe('bytes');
  await eventually(openStreams).toBe(0);

  const local = Object.values(routes).filter(({ isLocal }) => isLocal);
  for (const [method, path] of [
    ...local.map(({ method, path }) => [method, path.replace(/\{\w+\}/g, '1')]),
    ...['/v1/boots/', '/v1//boots', '/v1/%62oots', '/v1/vms/../boots', '/v1/boots#/v1/vms'].map((odd) => [
      'POST',
      odd,
    ]),
  ]) {
    expect((await ask(method, path, bearer)).json.error.message).toContain("only on the daemon's socket");
  }
  expect((await ask('GET', vm, { ...bearer, connection: 'upgrade', upgrade: 'tcp' })).status).toBe(400);

  const { text: figures } = await ask('GET', '/metrics', withKey);
  expect(figures).toContain('\nvmfork_vms_running 1\n');
  expect(figures).toContain(
    'vmfork_gateway_request_seconds_count{route="POST /v2/sandboxes",status="201"} 1',
  );
});

test('one TLS port speaks HTTP/2 and HTTP/1.1, and holds 2000 open streams', async () => {
  const tls = await makeCertificate();
  const { url, port, work, client } = await simulatedGateway({ tls });
  let session = connect(url, { ca: tls.cert, maxSessionMemory: 100 });
  onTestFinished(() => session.destroy());
  session.on('error', () => {});
  const open = (method, path, headers) =>
    session
      .request({ ':method': method, ':path': path, ...headers }, { endStream: method === 'GET' })
      .on('error', () => {});
  const created = open('POST', '/v2/sandboxes', { ...withKey, 'content-type': 'application/json' });
  const { sandboxID: sandboxId, envdAccessToken } = JSON.parse(
    await text(created.end('{"templateID":"image"}')),
  );
  const guest = guestHeaders({ sandboxId, envdAccessToken });
  const streams = async () => streamsIn(await text(open('GET', '/metrics', withKey)));

  const host = `${await echoServer()}-${sandboxId}.localhost`;
  const echoed = await text(open('PUT', '/a', { ':authority': host }).end('body'));
  expect(JSON.parse(echoed)).toMatchObject({ body: 'body', headers: { host } });
  const [old] = await once(get(`${url}/health`, { ca: tls.cert, agent: false }), 'response');
  expect([old.httpVersion, old.resume().statusCode]).toEqual(['1.1', 204]);
  const socket = connectTls({ host: '127.0.0.1', port, ca: tls.cert });
  socket.write(`GET / HTTP/1.1\r\nHost: ${host}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n`);
  expect(String(await once(socket, 'data'))).toContain('101 Switching Protocols');
  socket.destroy();
  await eventually(streams).toBe(0);

  const path = join(work, 'kept');
  writeFileSync(path, 'old');
  const cut = open('POST', `/files?path=${path}`, guest);
  cut.write('new');
  await eventually(streams).toBe(1);
  cut.destroy(new Error('The client gave up.'));
  await eventually(streams).toBe(0);

  const { pid } = (
    await (await client.events('startCommand', { vm: sandboxId, cmd: ['cat'], stdin: true })).next()
  ).value;
  const call = (method) =>
    open('POST', `/process.Process/${method}`, { ...guest, 'content-type': 'application/connect+json' });
  // Most are idle streams of input, since each follower costs the one agent time.
  const followers = Array.from({ length: 20 }, () => call('Connect').end(envelope({ process: { pid } })));
  await Promise.all(followers.map((each) => once(each, 'readable')));
  const feeders = Array.from({ length: 1980 }, () => call('StreamInput'));
  await eventually(streams).toBe(2000);
  await text(
    feeders
      .at(-1)
      .end(
        Buffer.concat(
          [{ start: { process: { pid } } }, { data: { input: { stdin: btoa('all') } } }].map(envelope),
        ),
      ),
  );
  await client.call('sendInput', { vm: sandboxId, pid, close: true });
  for (const follower of followers)
    expect(await text(follower)).toMatch(new RegExp(`${btoa('all')}.*exit status 0`, 's'));
  // This still runs inside the client's read of the last frame, and Node 20 would go on with a freed stream.
  await setImmediate();
  session.destroy();
  session = connect(url, { ca: tls.cert }).on('error', () => {});
  await eventually(streams).toBe(0);
  expect(readFileSync(path, 'utf8')).toBe('old');
});
