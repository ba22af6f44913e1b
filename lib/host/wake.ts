import { reporting } from '../base/diagnostics.js';
import type { Claim } from '../store/index.js';
import type { LaunchOptions } from '../vm/restore/memory-choice.js';
import { Restorer } from '../vm/restore/restorer.js';
import type { Run } from '../vm/run.js';
import type { Supervisor } from '../vm/supervisor.js';

/**
 * Starts a suspended VM's next run. After a failure it is still suspended. The guest runs only once its
 * suspension is gone for good, so that no crash can make it run twice from one state.
 */
export async function wake(supervisor: Supervisor, claim: Claim, options: LaunchOptions): Promise<Run> {
  await using restorer = await Restorer.open(supervisor, claim.state, options);
  const run = await restorer.start(options.signal, { parked: true });
  try {
    await supervisor.saves.finish(async () => {
      await claim.commit();
      await run.resume().catch(async (error) => {
        await run.end('killed');
        await supervisor.store
          .suspend(claim.vm, claim.state, claim.info)
          .catch(reporting('suspending a VM that did not wake'));
        throw error;
      });
    });
    return run;
  } catch (error) {
    await run.end('killed');
    throw error;
  }
}
