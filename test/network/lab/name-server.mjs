// name-server.mjs ADDRESS ZONE: a resolver for the lab. It logs each query as 'PROTOCOL NAME HEX'.
// 'over-tcp.NAME' is NAME, but truncated over UDP. 'mute.NAME' gets no answer. '*.NAME' in the zone covers one label.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer } from 'node:net';
import packets from 'dns-packet';

const address = process.argv[2];
const zone = JSON.parse(process.argv[3]);

function recordsOf(name) {
  const entry = zone[name.replace(/^over-tcp\./, '')] ?? zone[name.replace(/^[^.]+/, '*')] ?? [];
  if (typeof entry === 'string') return [{ name, type: 'CNAME', data: entry }, ...recordsOf(entry)];
  return entry.map((data) => ({ name, type: 'A', data }));
}

function answer(protocol, message) {
  const { id, questions } = packets.decode(message);
  const [{ name, type }] = questions;
  console.log(protocol, name, message.toString('hex'));
  if (name.startsWith('mute.')) return undefined;
  const records = recordsOf(name);
  const flags = packets.RECURSION_AVAILABLE | (records.length > 0 ? 0 : 3);
  const reply = { id, type: 'response', questions, flags };
  if (protocol === 'udp' && name.startsWith('over-tcp.')) reply.flags |= packets.TRUNCATED_RESPONSE;
  else if (type === 'A') reply.answers = records;
  return reply;
}

const udp = createSocket('udp4').bind(53, address);
udp.on('message', (message, sender) => {
  const reply = answer('udp', message);
  if (reply) udp.send(packets.encode(reply), sender.port, sender.address);
});
const tcp = createServer((socket) => {
  socket.on('error', () => socket.destroy());
  socket.once('data', (frame) => {
    const reply = answer('tcp', frame.subarray(2));
    if (reply) socket.end(packets.streamEncode(reply));
  });
}).listen(53, address);
await Promise.all([once(udp, 'listening'), once(tcp, 'listening')]);
console.log('ready');
process.stdin.on('end', () => process.exit()).resume();
