import { unless } from '../../base/errors.js';
import { deferred } from '../../base/waiting.js';
import { type CommandExit, CommandExitError, type CommandResult } from '../../sandbox/index.js';
import type { Operations } from './call.js';
import { relay } from './relay.js';

export const commands: Operations<
  'run' | 'listCommands' | 'startCommand' | 'followCommand' | 'sendInput' | 'signalCommand' | 'resizeTerminal'
> = {
  async run({ manager, signal }, { vm, cmd, ...options }) {
    const box = await manager.sandbox(vm, signal);
    const result = await box.commands.run(cmd, { ...options, signal }).catch(asResult);
    return { ...exitOf(result), stdout: result.stdout, stderr: result.stderr };
  },

  listCommands: async ({ manager, signal }, { vm, includeFinished }) =>
    (await manager.sandbox(vm, signal)).commands.list({ includeFinished, signal }),

  async startCommand(
    { manager, signal },
    { vm, cmd, terminal, stdin = false, killOnDisconnect, ...launch },
    events,
  ) {
    const box = await manager.sandbox(vm, signal);
    if (!terminal) {
      if (cmd === undefined) throw new TypeError('Give cmd, or terminal for a shell.');
      return relay(
        await box.commands.startReader(cmd, { stdin, ...launch }),
        events,
        signal,
        killOnDisconnect,
      );
    }
    const announced = deferred();
    const onData = (bytes: Uint8Array): Promise<void> =>
      announced.promise.then(() => events.send({ stdout: toBase64(bytes) }));
    // A callback that fails would kill the shell, and an abort reaches the wait below too.
    const shell = await box.pty.create({
      ...launch,
      ...terminal,
      cmd,
      onData: (bytes) => onData(bytes).catch(unless('ABORTED')),
    });
    try {
      await events.send({ pid: shell.pid, skippedBytes: 0 }).finally(announced.resolve);
      await events.send({ exit: exitOf(await shell.wait({ signal }).catch(asResult)) });
    } finally {
      await (killOnDisconnect ? shell.close() : shell.disconnect());
    }
  },

  async followCommand({ manager, signal }, { vm, pid }, events) {
    const { commands } = await manager.sandbox(vm, signal);
    await relay(await commands.attachReader(pid, { signal }), events, signal);
  },

  async sendInput({ manager, signal, input }, { vm, pid, close }) {
    const { commands } = await manager.sandbox(vm, signal);
    const patient = { requestTimeoutMs: 0, signal };
    for await (const chunk of input()) await commands.sendStdin(pid, chunk, patient);
    if (close) await commands.closeStdin(pid, patient);
    return {};
  },

  async signalCommand({ manager, signal }, { vm, pid, signal: name }) {
    const { commands } = await manager.sandbox(vm, signal);
    return { found: await commands.kill(pid, { killSignal: name as NodeJS.Signals | undefined, signal }) };
  },

  async resizeTerminal({ manager, signal }, { vm, pid, ...size }) {
    await (await manager.sandbox(vm, signal)).pty.resize(pid, size, { signal });
    return {};
  },
};

function toBase64({ buffer, byteOffset, length }: Uint8Array): string {
  return Buffer.from(buffer, byteOffset, length).toString('base64');
}

function asResult(error: unknown): CommandResult {
  if (error instanceof CommandExitError) return error;
  throw error;
}

function exitOf({ exitCode, signal, oomKills, outOfMemory }: CommandExit): CommandExit {
  return { exitCode, signal, oomKills, outOfMemory };
}
