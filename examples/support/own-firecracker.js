// Stands for the code with which your runtime starts Firecracker and calls its API. It uses nothing of vmfork.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { openSync, writeFileSync } from 'node:fs';
import { request } from 'node:http';
import { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

/** The names of its files begin with `prefix`. It is killed when this process exits. */
export async function startFirecracker(binary, prefix) {
  const [apiSocket, fifo, log] = ['sock', 'stdin', 'log'].map((suffix) => `${prefix}.${suffix}`);
  // Firecracker takes serial input from a FIFO, but not from the sockets that Node uses as pipes.
  execFileSync('mkfifo', [fifo]);
  const stdin = openSync(fifo, 'r+');
  writeFileSync(log, '');
  const child = spawn(binary, ['--api-sock', apiSocket, '--log-path', log], {
    stdio: [stdin, 'pipe', 'inherit'],
  });
  const exited = once(child, 'exit');
  process.once('exit', () => child.kill('SIGKILL'));

  const write = (chunk, _encoding, done) => done(writeFileSync(stdin, chunk));
  const console = new Duplex({ read() {}, write });
  child.stdout.on('data', (chunk) => console.push(chunk));

  async function call(method, path, body) {
    const sent = request({ socketPath: apiSocket, method, path, agent: false });
    const [response] = await once(sent.end(JSON.stringify(body)), 'response');
    const reply = await text(response);
    if (response.statusCode >= 300) throw new Error(`${method} ${path}: ${reply}`);
    return reply;
  }

  while (!(await call('GET', '/').catch(() => undefined))) {
    if (child.exitCode !== null || child.signalCode) throw new Error(`${binary} ended before it listened.`);
    await sleep(2);
  }

  async function kill() {
    child.kill('SIGKILL');
    await exited;
  }
  return { apiSocket, console, exited, call, kill };
}
