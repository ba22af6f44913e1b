import { expect } from 'vitest';
import { simulatedDaemon } from '../daemon/setup.js';
import { pytest, pythonTest } from './setup.js';

pythonTest('the Python client checks its arguments, and explains odd replies', async () => {
  const { code, output } = await pytest('test_failures.py');
  expect(code, output).toBe(0);
});

pythonTest("the Python client drives a store's daemon, sync and async", async () => {
  const { dir } = await simulatedDaemon();
  const { code, output } = await pytest('test_client.py', { VMFORK_TEST_STORE: dir });
  expect(code, output).toBe(0);
});
