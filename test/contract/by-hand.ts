// Drives Firecracker, or the simulator, with nothing of vmfork's in between.
import { execFileSync, spawn } from 'node:child_process';
import { closeSync, constants, existsSync, mkdtempSync, openSync, readFileSync, rmSync } from 'node:fs';
import { Agent, request as httpRequest } from 'node:http';
import { connect, Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { Duplex, type Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { simulator } from 'vmfork/testing';

export interface Bench {
  name: string;
  binary: string;
  /** Why this machine cannot run it. */
  skip: string | undefined;
}

export interface Reply {
  status: number;
  /** The parsed JSON, if there was any. */
  body: Record<string, unknown> | undefined;
}

export interface Exit {
  code: number | null;
  signal: NodeJS.Signals | null;
}

export interface HandStarted {
  pid: number;
  apiSocket: string;
  /** The process's working directory, which holds its log as `log`. `close` removes it. */
  dir: string;
  console: Duplex;
  exited: Promise<Exit>;
  request(method: string, path: string, body?: unknown): Promise<Reply>;
  close(): Promise<void>;
}

export interface StartOptions {
  args?: string[];
  env?: Record<string, string>;
}

export const benches: Bench[] = [{ name: 'simulator', binary: simulator, skip: undefined }, realBench()];

export function titleOf({ name, skip }: Bench): string {
  return skip ? `${name} (skipped: ${skip})` : name;
}

/** Why a bench that can boot cannot load through userfaultfd. The simulator needs no privilege for it. */
export function whyNoUffd({ binary }: Bench): string | undefined {
  if (binary === simulator) return undefined;
  if (existsSync('/dev/userfaultfd')) return whyNoAccess('/dev/userfaultfd');
  const isAllowed =
    process.getuid?.() === 0 || readFileSync('/proc/sys/vm/unprivileged_userfaultfd', 'utf8').trim() === '1';
  return isAllowed ? undefined : 'userfaultfd needs privilege';
}

export async function startByHand(
  binary: string,
  { args = [], env }: StartOptions = {},
): Promise<HandStarted> {
  const dir = mkdtempSync(join(tmpdir(), 'vmfork-by-hand-'));
  const apiSocket = join(dir, 'api.sock');
  // Node's own pipes are sockets, from which Firecracker takes no serial input. As its output, one is full
  // after a few hundred writes of a byte each, and Firecracker does not wait for room.
  execFileSync('mkfifo', [join(dir, 'stdin'), join(dir, 'stdout')]);
  const fifo = openSync(join(dir, 'stdin'), constants.O_RDWR);
  const outputReader = openSync(join(dir, 'stdout'), constants.O_RDONLY | constants.O_NONBLOCK);
  const outputWriter = openSync(join(dir, 'stdout'), constants.O_WRONLY);
  closeSync(openSync(join(dir, 'log'), 'w'));
  const child = spawn(binary, ['--api-sock', apiSocket, '--log-path', 'log', ...args], {
    cwd: dir,
    env: { ...process.env, ...env },
    stdio: [fifo, outputWriter, 'ignore'],
  });
  closeSync(outputWriter);
  const output = new Socket({ fd: outputReader, writable: false });
  const input = new Socket({ fd: fifo, readable: false });
  const agent = new Agent({ keepAlive: true, maxSockets: 1 });
  const exited = new Promise<Exit>((resolve, reject) => {
    child.once('exit', (code, signal) => resolve({ code, signal })).once('error', reject);
  });
  const close = async (): Promise<void> => {
    child.kill('SIGKILL');
    await Promise.allSettled([exited]);
    agent.destroy();
    input.destroy();
    output.destroy();
    rmSync(dir, { recursive: true, force: true });
  };
  try {
    while (!(await Promise.race([accepts(apiSocket), exited.then(failedToStart)]))) await sleep(2);
  } catch (error) {
    await close();
    throw error;
  }
  return {
    pid: child.pid as number,
    apiSocket,
    dir,
    console: joinConsole(output, input),
    exited,
    request: (method, path, body) => send({ socketPath: apiSocket, agent, method, path }, body),
    close,
  };
}

function failedToStart(exit: Exit): never {
  throw new Error(`The process ended before it listened: ${JSON.stringify(exit)}`);
}

function accepts(path: string): Promise<boolean> {
  return new Promise((resolve) => {
    const socket = connect(path, () => socket.destroy());
    socket.on('error', () => {}).on('close', (failed) => resolve(!failed));
  });
}

function joinConsole(output: Readable, input: Socket): Duplex {
  const joined = new Duplex({
    read() {},
    write: (chunk, _encoding, done) => input.write(chunk, () => done()),
  });
  output.on('data', (chunk) => joined.push(chunk)).on('end', () => joined.push(null));
  return joined;
}

function send(
  target: { socketPath: string; agent: Agent; method: string; path: string },
  body: unknown,
): Promise<Reply> {
  return new Promise((resolve, reject) => {
    const request = httpRequest(target, (response) => {
      text(response)
        .then((json) => ({ status: response.statusCode ?? 0, body: json ? JSON.parse(json) : undefined }))
        .then(resolve, reject);
    });
    request.on('error', reject).end(body === undefined ? undefined : JSON.stringify(body));
  });
}

function realBench(): Bench {
  const candidates = (process.env.PATH ?? '').split(delimiter).map((dir) => join(dir, 'firecracker'));
  const binary = candidates.find((path) => existsSync(path));
  return {
    name: 'Firecracker',
    binary: binary ?? 'firecracker',
    skip: binary ? whyNoKvm() : 'firecracker is not on PATH',
  };
}

function whyNoKvm(): string | undefined {
  if (process.arch !== 'x64') return 'the probe guest needs x86-64';
  return whyNoAccess('/dev/kvm');
}

function whyNoAccess(device: string): string | undefined {
  try {
    closeSync(openSync(device, 'r+'));
    return undefined;
  } catch {
    return `${device} does not open`;
  }
}
