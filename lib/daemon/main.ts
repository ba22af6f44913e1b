// The daemon as the first command that needs it starts it, in the background. `vmfork serve` runs its own.
import { subscribe } from 'node:diagnostics_channel';
import { inspect } from 'node:util';
import { describeDiagnostic, reporting } from '../base/diagnostics.js';
import { type FlatError, flattenError } from '../base/errors.js';
import { Daemon } from './daemon.js';
import { log } from './log.js';

function tellCommand(message: { error?: FlatError }): Promise<void> {
  return new Promise((resolve) => (process.send ? process.send(message, () => resolve()) : resolve()));
}

async function hold(dir: string): Promise<void> {
  subscribe('vmfork:error', (message) => log(dir, describeDiagnostic(message)));
  const daemon = await Daemon.open({ dir });
  if (!daemon) return tellCommand({});
  process.title = `vmfork daemon ${dir}`;
  for (const name of ['SIGTERM', 'SIGINT', 'SIGHUP']) process.on(name, () => daemon.leave());
  // The VMs die with this process, so they are saved even after a fault in it.
  process.on('uncaughtException', (error) => {
    log(dir, inspect(error));
    daemon.leave();
  });
  await tellCommand({});
  await daemon.left;
}

process.on('error', reporting('answering the command that started the daemon'));
await hold(process.argv[2] as string).catch(async (error) => {
  await tellCommand({ error: flattenError(error) });
  process.exit(1);
});
process.exit(0);
