// The holder: a process that keeps a store's VMs running between commands. The first command that needs it starts it.
import { subscribe } from 'node:diagnostics_channel';
import { inspect } from 'node:util';
import { reporting } from '../../base/diagnostics.js';
import { type FlatError, flattenError } from '../../base/errors.js';
import { describeDiagnostic } from '../failures.js';
import { Holder } from './holder.js';
import { log } from './log.js';
import { VmManager } from './vm-manager.js';

function tellCommand(message: { error?: FlatError }): Promise<void> {
  return new Promise((resolve) => (process.send ? process.send(message, () => resolve()) : resolve()));
}

async function hold(dir: string): Promise<void> {
  subscribe('vmfork:error', (message) => log(dir, describeDiagnostic(message)));
  await using manager = await VmManager.open(dir);
  const holder = await Holder.open(manager);
  if (!holder) return tellCommand({});
  process.title = `vmfork holder ${dir}`;
  for (const name of ['SIGTERM', 'SIGINT', 'SIGHUP']) process.on(name, () => holder.leave());
  // The VMs die with this process, so they are saved even after a fault in it.
  process.on('uncaughtException', (error) => {
    log(dir, inspect(error));
    holder.leave();
  });
  await tellCommand({});
  await holder.left;
}

process.on('error', reporting('answering the command that started the holder'));
await hold(process.argv[2] as string).catch(async (error) => {
  await tellCommand({ error: flattenError(error) });
  process.exit(1);
});
process.exit(0);
