import { type ChildProcessWithoutNullStreams, spawn } from 'node:child_process';
import { access, constants, stat } from 'node:fs/promises';
import { delimiter, isAbsolute, join } from 'node:path';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { hasCode, toVmforkError, unless, VmforkError } from './errors.js';
import { optional, throwIfAborted, type WaitOptions } from './waiting.js';

/** An external program, and the package to suggest when it is missing. */
export interface Tool {
  program: string;
  debianPackage: string;
}

export interface ToolOptions extends WaitOptions {
  cwd?: string;
  /** Added to this process's environment. */
  env?: Readonly<Record<string, string>>;
  input?: string | Uint8Array | Readable;
  /** For a tool that should answer at once. One whose work grows with its input is ended by the signal alone. */
  timeoutMs?: number;
  /** For a wrapper script: stopping it also stops the programs that it started. */
  ownProcessGroup?: boolean;
}

/** Debian keeps these off the PATH of users other than root. */
const systemDirectories: readonly string[] = ['/usr/sbin', '/sbin'];
const maxStderrCharacters = 4096;
const maxOutputBytes = 64 * 2 ** 20;
const killDelayMs = 2000;

export async function findOnPath(program: string): Promise<string | undefined> {
  const directories = [...(process.env.PATH ?? '').split(delimiter).filter(isAbsolute), ...systemDirectories];
  for (const directory of directories) {
    if (await isExecutable(join(directory, program))) return join(directory, program);
  }
  return undefined;
}

/** The tool's absolute path, or TOOL_MISSING. */
export async function findTool({ program, debianPackage }: Tool): Promise<string> {
  const found = await findOnPath(program);
  if (found) return found;
  const { currentDistribution, installCommands } = await import('./distribution.js');
  const how = installCommands(await currentDistribution(), [debianPackage]).join(' && ');
  const message = `${program} is not installed. Install it (${how || `Debian has it in ${debianPackage}`}).`;
  throw new VmforkError('TOOL_MISSING', message, { tool: program, debianPackage });
}

/** Runs a tool to its end, without a shell, and gives its standard output as text. */
export function runTool(tool: Tool, args: readonly string[], options: ToolOptions = {}): Promise<string> {
  return streamTool(tool, args, options, async (output) => {
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of output as AsyncIterable<Buffer>) {
      size += chunk.length;
      if (size > maxOutputBytes) {
        const message = `${tool.program} printed more than ${maxOutputBytes} bytes, and was stopped.`;
        throw new VmforkError('TOOL_FAILED', message, { tool: tool.program });
      }
      chunks.push(chunk);
    }
    return Buffer.concat(chunks).toString();
  });
}

/** Runs a tool while `read` consumes its standard output. The tool has always ended when this settles. */
export async function streamTool<Result>(
  tool: Tool,
  args: readonly string[],
  { signal, cwd, env, input = '', timeoutMs, ownProcessGroup = false }: ToolOptions,
  read: (output: Readable) => Promise<Result>,
): Promise<Result> {
  const path = await findTool(tool);
  throwIfAborted(signal);
  const child = spawn(path, args, { cwd, env: { ...process.env, ...env }, detached: ownProcessGroup });
  await new Promise((resolve, reject) => {
    child.once('spawn', resolve).on('error', (error) => reject(toVmforkError(error)));
  });

  let stderr = '';
  child.stderr.setEncoding('utf8').on('data', (text: string) => {
    stderr = (stderr + text).slice(-maxStderrCharacters);
  });
  const closed = new Promise<void>((resolve) => child.once('close', () => resolve()));
  // A tool may stop reading early; its exit status tells whether that was a failure.
  optional(pipeline(input instanceof Readable ? input : Readable.from([input]), child.stdin));

  const stop = (): void => stopTool(child, ownProcessGroup, closed);
  if (signal?.aborted) stop();
  signal?.addEventListener('abort', stop, { once: true });
  let isLate = false;
  const expire = (): void => {
    isLate = true;
    stop();
  };
  const deadline = timeoutMs === undefined ? undefined : setTimeout(expire, timeoutMs);
  const reading = read(child.stdout);
  const readerFailed = await reading.then(
    () => false,
    () => true,
  );
  // Output that is cut short upsets its reader too, but then the tool's own complaint is the cause.
  const readerGaveUp = readerFailed && !child.stdout.readableEnded;
  if (readerGaveUp) stop();
  child.stdout.resume();
  await closed;
  clearTimeout(deadline);
  signal?.removeEventListener('abort', stop);

  throwIfAborted(signal);
  if (isLate) {
    const message = `${tool.program} did not finish within ${timeoutMs} ms, and was stopped. Try again.`;
    throw new VmforkError('TIMEOUT', message, { tool: tool.program, timeoutMs });
  }
  if (child.exitCode !== 0 && !readerGaveUp) throw toolFailure(tool, child, stderr.trim());
  return reading;
}

/** SIGINT comes first, because it is the signal that scripts clean up after. */
function stopTool(child: ChildProcessWithoutNullStreams, wholeGroup: boolean, closed: Promise<void>): void {
  const send = (signal: NodeJS.Signals): void => {
    try {
      // A group outlives its leader, and its id is not reused while it has members.
      if (wholeGroup && child.pid) process.kill(-child.pid, signal);
      else child.kill(signal);
    } catch (error) {
      if (!hasCode(error, 'ESRCH', 'EPERM')) throw error;
    }
  };
  send('SIGINT');
  const timer = setTimeout(() => {
    send('SIGKILL');
    child.stdout.destroy();
    child.stderr.destroy();
  }, killDelayMs);
  closed.then(() => clearTimeout(timer));
}

function toolFailure({ program }: Tool, child: ChildProcessWithoutNullStreams, stderr: string): VmforkError {
  const { exitCode, signalCode } = child;
  const ending = signalCode ? `was killed by ${signalCode}` : `failed with exit code ${exitCode}`;
  const message = `${program} ${ending}${stderr ? `: ${stderr}` : '.'}`;
  return new VmforkError('TOOL_FAILED', message, { tool: program, exitCode, signal: signalCode, stderr });
}

export async function isExecutable(path: string): Promise<boolean> {
  try {
    await access(path, constants.X_OK);
    return (await stat(path)).isFile();
  } catch (error) {
    // A failing disk or a shortage of memory must not pass for a missing program.
    unless('ENOENT', 'ENOTDIR', 'EACCES', 'EPERM', 'ELOOP', 'ENAMETOOLONG')(error);
    return false;
  }
}
