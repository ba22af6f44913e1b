import { type DestinationStream, destination, type Logger, pino } from 'pino';

export function createLog(level = 'info', to: DestinationStream = destination(2)): Logger {
  return pino({ level, name: 'gateway', serializers: { err: withoutMessage } }, to);
}

/** A message may quote a command or a variable, so only the client gets that. */
function withoutMessage(error: unknown): object {
  const { name, code, message = '', stack = '' } = (error ?? {}) as NodeJS.ErrnoException;
  const at = stack.indexOf(message);
  return {
    type: name,
    code,
    stack: at < 0 ? undefined : stack.slice(at + message.length).match(/(?<=^ {4}at ).*/gm),
  };
}
