import { once } from 'node:events';
import { connect } from 'node:net';
import { describe, expect, onTestFinished, test } from 'vitest';
import { benches, titleOf } from './by-hand.js';
import { eventually, start } from './steps.js';

const getVersion = 'GET /version HTTP/1.1\r\n\r\n';
const machine = '{"vcpu_count":2,"mem_size_mib":16}';
const putMachine = `PUT /machine-config HTTP/1.1\r\nContent-Length: ${machine.length}\r\n\r\n${machine}`;

async function open({ apiSocket }) {
  const socket = connect(apiSocket).on('error', () => {});
  onTestFinished(() => void socket.destroy());
  let received = '';
  socket.on('data', (chunk) => (received += chunk));
  await once(socket, 'connect');
  const replies = (count) =>
    eventually(() => {
      const all = received.split(/(?=HTTP\/1\.1 )/);
      expect(all.filter((reply) => reply.includes('\r\n\r\n'))).toHaveLength(count);
      return all;
    });
  return { socket, replies };
}

for (const bench of benches) {
  describe.skipIf(bench.skip)(`the HTTP of ${titleOf(bench)}`, () => {
    test('keeps the connection, and answers success with no reason phrase and no length', async () => {
      const { socket, replies } = await open(await start(bench.binary));
      for (const letter of putMachine) await new Promise((resolve) => socket.write(letter, resolve));
      expect(await replies(1)).toEqual([
        'HTTP/1.1 204 \r\nServer: Firecracker API\r\nConnection: keep-alive\r\n\r\n',
      ]);
      socket.write(getVersion);
      expect((await replies(2))[1]).toMatch(/^HTTP\/1.1 200 \r\n.*Content-Length: \d+\r\n\r\n\{/s);
    });

    test('answers pipelined requests in order, past a failed one', async () => {
      const { socket, replies } = await open(await start(bench.binary));
      socket.write(`${putMachine}GET /nowhere HTTP/1.1\r\n\r\nGET /machine-config HTTP/1.1\r\n\r\n`);
      expect(await replies(3)).toEqual([
        expect.stringContaining(' 204 '),
        expect.stringMatching(/ 400 .*"fault_message":"Invalid request method and\/or path: GET nowhere/s),
        expect.stringContaining('"mem_size_mib":16'),
      ]);
    });

    test('tells a client that asks to continue', async () => {
      const { socket, replies } = await open(await start(bench.binary));
      socket.write(putMachine.replace(`\r\n${machine}`, 'Expect: 100-continue\r\n\r\n'));
      expect((await replies(1))[0]).toContain(' 100 ');
      socket.write(machine);
      expect((await replies(2))[1]).toContain(' 204 ');
    });

    test.for([
      ['nonsense', 'nonsense\r\n\r\n'],
      ['an unknown method', 'POST / HTTP/1.1\r\n\r\n'],
      ['too long a body', 'PUT /vsock HTTP/1.1\r\nContent-Length: 51201\r\n\r\n'],
    ])('answers %s with a body that is not JSON', async ([, request]) => {
      const { socket, replies } = await open(await start(bench.binary));
      socket.write(request);
      const [head, body] = (await replies(1))[0].split('\r\n\r\n');
      expect(head).toContain(' 400 ');
      expect(body).toMatch(/^\{ "error": ".*\nAll previous unanswered requests will be dropped\." \}$/);
    });

    test('refuses a GET with a body, and a PUT without one', async () => {
      const { socket, replies } = await open(await start(bench.binary));
      socket.write('GET / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}PUT /vsock HTTP/1.1\r\n\r\n');
      expect(await replies(2)).toEqual([
        expect.stringContaining('GET request cannot have a body.'),
        expect.stringContaining('Empty PUT request.'),
      ]);
    });

    test('marks the use of a deprecated field', async () => {
      const { socket, replies } = await open(await start(bench.binary));
      const body = '{"vsock_id":"old","guest_cid":3,"uds_path":"v.sock"}';
      socket.write(`PUT /vsock HTTP/1.1\r\nContent-Length: ${body.length}\r\n\r\n${body}`);
      expect((await replies(1))[0]).toMatch(/ 204 .*\r\nDeprecation: true\r\n/s);
    });

    test('turns away the eleventh connection', async () => {
      const vm = await start(bench.binary);
      for (let count = 0; count < 10; count++) {
        const { socket, replies } = await open(vm);
        socket.write(getVersion);
        expect((await replies(1))[0]).toContain(' 200 ');
      }
      expect((await (await open(vm)).replies(1))[0]).toContain(' 503');
    });
  });
}
