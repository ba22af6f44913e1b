import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { expect, onTestFinished } from 'vitest';
import { main } from '../cli/setup.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { simulatedGuests, storeImage } from '../sandbox/simulated.js';
import { pytest, pythonTest } from './setup.js';

pythonTest("the Python client works beside E2B's SDK, and so does its example", async () => {
  const guests = await simulatedGuests();
  const dir = join(await makeDirectory(), 'store');
  await storeImage(dir, guests.binary);
  const args = [main, 'serve', '--port', '0', '--no-limits', '--log-level', 'error'];
  const env = { ...process.env, VMFORK_DIR: dir, VMFORK_FIRECRACKER: guests.binary, VMFORK_API_KEY: '' };
  const server = spawn(process.execPath, args, { env, stdio: ['ignore', 'pipe', 'inherit'] });
  const exited = once(server, 'exit');
  onTestFinished(() => server.kill() && exited);
  const variables = {};
  for await (const line of createInterface(server.stdout)) {
    const [, name, value] = /^export (\w+)=(.+)$/.exec(line);
    variables[name] = value;
    if (name === 'E2B_API_KEY') break;
  }

  const { code, output } = await pytest('test_served.py', variables);
  expect(code, output).toBe(0);
});
