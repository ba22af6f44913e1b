import { closedError } from '../base/errors.js';
import type { Vms } from '../host/registry.js';
import { Launcher, type LaunchOptions } from './launch.js';
import type { Run } from './run.js';
import type { Services } from './services.js';
import { Vm } from './vm.js';

/** Starts a suspended VM's next run. After a failure it is still suspended. */
export async function wake(
  services: Services,
  vms: Vms,
  idOrName: string,
  options: LaunchOptions,
): Promise<Vm> {
  const { signal } = options;
  const claim = await services.store.claimSuspended(idOrName, { signal });
  let run: Run | undefined;
  try {
    await using launcher = await Launcher.open(services, claim.state, options);
    run = await launcher.launch(signal);
    if (services.closing.aborted) throw closedError('host');
    await claim.commit();
  } catch (error) {
    await run?.end('killed');
    throw error;
  } finally {
    await claim.close();
  }
  const { name } = claim.info as { name: string | null };
  const known = vms.get(claim.vm);
  const vm =
    known && (await known.wakeInto(run))
      ? known
      : new Vm(services, claim.vm, run, { name: name ?? undefined });
  vms.add(vm);
  services.emit('wake', vm);
  return vm;
}
