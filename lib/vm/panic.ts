import { VmforkError } from '../base/errors.js';
import type { VmConsole } from './console.js';
import type { VmExit } from './run.js';

/** A panic's message is followed by stack traces, and after a lack of memory by a list of processes. */
const lastBytes = 32 * 1024;

/** Linux reboots after a panic, which Firecracker reports as a clean exit. Only the console tells. */
export function explainPanic(exit: VmExit, console: VmConsole): VmExit {
  if (exit.reason !== 'exited' || exit.signal) return exit;
  const text = console.recent().subarray(-lastBytes).toString('latin1');
  const words = /Kernel panic - not syncing: ([ -~]{0,200})/.exec(text)?.[1];
  if (words === undefined) return exit;
  const remedy = /memory/i.test(words) ? 'Give it more memoryMiB.' : 'Its console has the details.';
  const error = new VmforkError(
    'GUEST_PANIC',
    `The guest's kernel panicked: ${JSON.stringify(words)}. ${remedy}`,
  );
  return { ...exit, reason: 'failed', cause: 'panic', error };
}
