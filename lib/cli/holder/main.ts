// The holder: a process that keeps a store's VMs running between commands. The first command that needs it starts it.
import { inspect } from 'node:util';
import { ignore } from '../../base/waiting.js';
import { type Failure, toFailure } from '../failures.js';
import { Fleet } from './fleet.js';
import { Holder } from './holder.js';

function report(message: { failure?: Failure }): Promise<void> {
  return new Promise((resolve) => (process.send ? process.send(message, () => resolve()) : resolve()));
}

async function hold(dir: string): Promise<void> {
  await using fleet = await Fleet.open(dir);
  const holder = await Holder.open(fleet);
  if (!holder) return report({});
  process.title = `vmfork holder ${dir}`;
  for (const name of ['SIGTERM', 'SIGINT', 'SIGHUP']) process.on(name, () => holder.leave());
  // The VMs die with this process, so they are saved even after a fault in it.
  process.on('uncaughtException', (error) => {
    fleet.log(inspect(error));
    holder.leave();
  });
  await report({});
  await holder.left;
}

process.on('error', ignore);
await hold(process.argv[2] as string).catch(async (error) => {
  await report({ failure: toFailure(error) });
  process.exit(1);
});
process.exit(0);
