import { effort, type Lab } from '../lab.js';
import { atLeast, type SuiteResult } from '../results.js';
import { inTurns, sample } from '../sampling.js';
import { cpuMsOf } from '../system.js';
import { baselineSandbox } from './baseline.js';
import { startDriver } from './driver.js';
import { commandLine, serveSimulated } from './served.js';

export async function cpuOfCommands(lab: Lab): Promise<SuiteResult> {
  lab.progress("a command's round trip");
  // The kernel reports CPU time in steps of 10 ms, so a sample is many commands.
  const [batch, warmUp] = lab.quick ? [20, 1] : [300, 1000];
  await using served = await serveSimulated(lab);
  await using baseline = lab.baseline === undefined ? undefined : await baselineSandbox(lab, lab.baseline);
  await using python = startDriver(
    'commands.py',
    [process.execPath, commandLine, ...(baseline?.exec ?? [])],
    served.env,
  );
  await python.ask(`sdk ${warmUp}`);

  const throughSdk = async (): Promise<Record<string, number>> => {
    const before = await cpuMsOf(served.pids);
    const { cpuMs, elapsedMs } = await python.ask<Cost>(`sdk ${batch}`);
    const serverCpuMs = ((await cpuMsOf(served.pids)) - before) / batch;
    return { serverCpuMs, sdkCpuMs: cpuMs, sdkElapsedMs: elapsedMs };
  };
  const throughExec = async (): Promise<Record<string, number>> => {
    const calls = lab.quick ? 1 : 5;
    const { cpuMs, elapsedMs } = await python.ask<Cost>(`exec ${calls}`);
    const old = baseline && (await python.ask<Cost>(`baseline ${calls}`));
    return { execCpuMs: cpuMs, execElapsedMs: elapsedMs, ...(old && { baselineExecCpuMs: old.cpuMs }) };
  };
  const figures = await sample(effort(lab, 10), async (turn) => {
    const [sdk, exec] = await inTurns(turn, throughSdk, throughExec);
    return { ...sdk, ...exec };
  });
  const over = (name: string): number => Number(figures[name]?.p50) / Number(figures.serverCpuMs?.p50);
  const title = "A command's round trip, on the simulator with agents on the host";
  return {
    tables: [{ title, rows: [{ labels: { command: 'echo' }, figures }] }],
    targets: [
      atLeast(50, "CPU of one vmfork exec, over the server's for a command (simulator)", over('execCpuMs')),
      ...(baseline
        ? [atLeast(50, "The same for the baseline's vmfork exec", over('baselineExecCpuMs'))]
        : []),
    ],
  };
}

/** For one command. */
interface Cost {
  cpuMs: number;
  elapsedMs: number;
}
