// loopback-only.js SOCKET PORT COMMAND...: in a new network namespace, runs a command whose only way out
// is that port, which leads to the Unix socket.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { pipeline } from 'node:stream';

const [socket, port, program, ...args] = process.argv.slice(2);
execFileSync('ip', ['link', 'set', 'lo', 'up']);
const relay = createServer((client) => pipeline(client, connect(socket), client, () => {}));
await once(relay.listen(Number(port), '127.0.0.1'), 'listening');
const [code] = await once(spawn(program, args, { stdio: 'inherit' }), 'exit');
process.exit(code ?? 1);
