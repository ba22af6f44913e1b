import { once } from 'node:events';
import { create as createMessage, fromBinary, toBinary } from '@bufbuild/protobuf';
import { expect, test } from 'vitest';
import { LaunchSchema, ReportSchema } from '#lib/e2b/envd/generated/process_pb.js';
import { eventually } from '../sandbox/agent/setup.js';
import { envelope, guestHeaders, simulatedGateway } from './setup.js';

const start = '/process.Process/Start';
const json = { 'content-type': 'application/connect+json' };
const launch = envelope({ process: { cmd: 'echo', args: ['hi'] }, fromTheFuture: true });

function split(bytes: Buffer): { flags: number; message: Buffer }[] {
  if (bytes.length === 0) return [];
  const end = 5 + bytes.readUInt32BE(1);
  return [{ flags: bytes[0], message: bytes.subarray(5, end) }, ...split(bytes.subarray(end))];
}

async function envelopesOf(request) {
  const [reply] = await once(request, 'response');
  return split(Buffer.concat(await reply.toArray()));
}

test('a stream speaks protobuf too, and ends in JSON', async () => {
  const { create, send } = await simulatedGateway();
  const headers = { ...guestHeaders(await create()), 'content-type': 'application/connect+proto' };
  const body = toBinary(
    LaunchSchema,
    createMessage(LaunchSchema, { process: { cmd: 'echo', args: ['hi'] } }),
  );
  const replies = await envelopesOf(
    send('POST', start, headers, Buffer.from([0, 0, 0, 0, body.length, ...body])),
  );
  expect(replies.pop()).toEqual({ flags: 2, message: Buffer.from('{}') });
  const [first, data, last] = replies.map(({ message }) => fromBinary(ReportSchema, message).event.kind);
  expect([first.case, `${Buffer.from(data.value.stream.value)}`, last.value.status]).toEqual([
    'start',
    'hi\n',
    'exit status 0',
  ]);
});

test("a malformed call gets one of Connect's codes, and holds no stream", async () => {
  const { create, send, ask, openStreams } = await simulatedGateway({ limits: { bodyBytes: 10_000 } });
  const guest = { ...guestHeaders(await create()), ...json };
  const cases = [
    [undefined, {}, launch],
    [undefined, { 'connect-timeout-ms': '0', 'connect-content-encoding': 'identity' }, launch],
    ['unimplemented', {}, Buffer.alloc(0)],
    ['unimplemented', {}, Buffer.concat([launch, launch])],
    ['unimplemented', { 'connect-content-encoding': 'gzip' }, launch],
    ['invalid_argument', {}, launch.subarray(0, 3)],
    ['invalid_argument', {}, launch.subarray(0, -1)],
    ['invalid_argument', {}, Buffer.from([1, ...launch.subarray(1)])],
    ['invalid_argument', {}, envelope({ process: 7 })],
    ['invalid_argument', {}, envelope({})],
    ['invalid_argument', { 'connect-timeout-ms': 'soon' }, launch],
    ['resource_exhausted', {}, envelope({ tag: 'a'.repeat(20_000) })],
    ['deadline_exceeded', { 'connect-timeout-ms': '200' }, envelope({ process: { cmd: 'cat' } })],
    // The rest of its body never comes.
    ['deadline_exceeded', { 'connect-timeout-ms': '200', 'content-length': 999 }, launch],
  ] as const;
  for (const [index, [code, headers, body]] of cases.entries()) {
    const { flags, message } = (await envelopesOf(send('POST', start, { ...guest, ...headers }, body))).at(
      -1,
    );
    expect([index, flags, JSON.parse(`${message}`).error?.code]).toEqual([index, 2, code]);
  }
  expect((await ask('POST', start, { ...guest, 'content-type': 'application/json' }, '{}')).status).toBe(415);
  await eventually(openStreams).toBe(0);
});

test('a client that hangs up leaves the later output to the next', async () => {
  const { create, startUnread, openStreams, client } = await simulatedGateway();
  const box = await create();
  const reply = await startUnread(box, 'echo early; read line; echo $line');
  let seen = '';
  reply.on('data', (chunk) => {
    seen += chunk;
  });
  await eventually(() => seen).toContain(btoa('early\n'));
  reply.destroy();
  await eventually(openStreams).toBe(0);
  await eventually(async () => (await client.call('stats', {})).daemon.openRequests).toBe(1);
  const [{ pid }] = await box.commands.list();
  await box.commands.sendStdin(pid, 'late\n');
  expect((await (await box.commands.connect(pid)).wait()).stdout).toBe('late\n');
});
