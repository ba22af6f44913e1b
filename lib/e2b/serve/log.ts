import { subscribe } from 'node:diagnostics_channel';
import { destination, type Logger, pino } from 'pino';
import type { ErrorMessage } from '../../base/diagnostics.js';

/** JSON lines on stderr, with the failures that no caller is there to hear. */
export function openLog(name: 'daemon' | 'gateway', level = 'info'): Logger {
  const log = pino({ name, level }, destination({ fd: 2, sync: true }));
  subscribe('vmfork:error', (message) => {
    // An error's other fields can hold a guest's output.
    const { during, error } = message as ErrorMessage;
    log.error({ during, code: (error as { code?: string }).code }, error.message);
  });
  return log;
}
