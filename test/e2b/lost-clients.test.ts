import { once } from 'node:events';
import { connect } from 'node:http2';
import { connect as connectTcp, createServer } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';
import { eventually, sendUntilHeld } from '../sandbox/agent/setup.js';
import { guestHeaders, guestServer, makeCertificate, simulatedGateway, streamsIn, withKey } from './setup.js';

function clientOf(port, { cert }) {
  const session = connect(`https://127.0.0.1:${port}`, { ca: cert }).on('error', () => {});
  onTestFinished(() => session.destroy());
  return (method, path, headers) =>
    session
      .request({ ':method': method, ':path': path, ...headers }, { endStream: method === 'GET' })
      .on('error', () => {});
}

/** Passes one connection on. After `hold`, the client's bytes arrive only with the reset, all at once. */
async function relayTo(port) {
  const upstream = connectTcp(port, '127.0.0.1').on('error', () => {});
  const held = [];
  let isHolding = false;
  const server = createServer((client) => {
    onTestFinished(() => void client.destroy());
    upstream.pipe(client.on('error', () => {}));
    client.on('data', (chunk) => (isHolding ? held.push(chunk) : upstream.write(chunk)));
  });
  onTestFinished(() => void server.close());
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return {
    port: server.address().port,
    hold: () => {
      isHolding = true;
    },
    reset: () => {
      upstream.write(Buffer.concat(held));
      upstream.resetAndDestroy();
    },
  };
}

test('an HTTP/2 client that dies in the middle of sending gives its streams back', async () => {
  const tls = await makeCertificate();
  const { port } = await simulatedGateway({ tls });
  const relay = await relayTo(port);
  const [dying, other] = [clientOf(relay.port, tls), clientOf(port, tls)];
  const streams = async () => streamsIn(await text(other('GET', '/metrics', withKey)));
  const created = dying('POST', '/v2/sandboxes', { ...withKey, 'content-type': 'application/json' });
  const { sandboxID, envdAccessToken } = JSON.parse(await text(created.end('{"templateID":"image"}')));
  const guest = guestHeaders({ sandboxId: sandboxID, envdAccessToken });
  dying('POST', '/process.Process/StreamInput', { ...guest, 'content-type': 'application/connect+json' });
  await eventually(streams).toBe(1);

  // The gateway's first answer to these fails, and it has more to read and answer.
  relay.hold();
  for (let count = 0; count < 30; count++) {
    dying('POST', '/nothing', {}).end(Buffer.alloc(8192));
    await sleep(5);
  }
  relay.reset();
  await eventually(streams).toBe(0);
});

test('so does an HTTP/1.1 client that dies while a guest holds its upload back', async () => {
  const { create, openStreams, port } = await simulatedGateway();
  const host = `${(await guestServer(() => {})).port}-${(await create()).sandboxId}.localhost`;
  const client = connectTcp(port, '127.0.0.1');
  client.write(`PUT / HTTP/1.1\r\nHost: ${host}\r\nContent-Length: ${2 ** 30}\r\n\r\n`);
  await sendUntilHeld(client);
  expect(await openStreams()).toBe(1);

  client.resetAndDestroy();
  await eventually(openStreams).toBe(0);
});

test('a body that is not JSON is refused under HTTP/2 without a warning beside the log', async () => {
  const tls = await makeCertificate();
  const { port } = await simulatedGateway({ tls });
  const warn = vi.spyOn(process, 'emitWarning');
  onTestFinished(() => warn.mockRestore());
  const request = clientOf(port, tls)('POST', '/v2/sandboxes', {
    ...withKey,
    'content-type': 'application/json',
  });
  expect(JSON.parse(await text(request.end('{')))).toMatchObject({ code: 400 });
  expect(warn).not.toHaveBeenCalled();
});
