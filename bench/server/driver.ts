import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';

/** The package has no copy of the Python programs, so the suite needs a checkout. */
export const driversDir = fileURLToPath(new URL('../../../bench/server/drivers/', import.meta.url));

/** A Python program that answers each line of its input with a line of JSON, until that input ends. */
export interface Driver extends AsyncDisposable {
  ask<Reply>(request?: string): Promise<Reply>;
}

export function startDriver(
  name: string,
  args: readonly (string | number)[],
  env: NodeJS.ProcessEnv,
): Driver {
  const child = spawn(process.env.VMFORK_TEST_PYTHON as string, [driversDir + name, ...args.map(String)], {
    env: { ...env, PYTHONDONTWRITEBYTECODE: '1', PYTHONUNBUFFERED: '1' },
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const closed = new Promise((resolve) => child.once('close', resolve));
  const started = once(child, 'spawn');
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  child.stdin.on('error', () => child.kill());
  return {
    async ask(request = '') {
      await started;
      child.stdin.write(`${request}\n`);
      const { done, value } = await lines.next();
      if (done) throw new Error(`${name} ended without an answer. Its output is above.`);
      return JSON.parse(value);
    },
    [Symbol.asyncDispose]: async () => {
      child.stdin.end();
      await closed;
    },
  };
}
