import { channel } from 'node:diagnostics_channel';
import { toVmforkError } from './errors.js';

/** What the channel `vmfork:error` carries: a failure that no caller is there to receive. */
export interface ErrorMessage {
  /** The work that failed, such as "removing a jail". */
  during: string;
  error: Error;
}

/** What the channel `vmfork:timing` carries. */
export interface TimingMessage {
  /** The work that ended, such as "capture". */
  name: string;
  /** The VM, run or snapshot that it was for. */
  id: string;
  /** In milliseconds. */
  timings: Readonly<Record<string, number>>;
}

const errors = channel('vmfork:error');
const timings = channel('vmfork:timing');

export function report(during: string, error: unknown): void {
  if (errors.hasSubscribers) errors.publish({ during, error: toVmforkError(error) } satisfies ErrorMessage);
}

/** For a message of the channel `vmfork:error`. */
export function describeDiagnostic(message: unknown): string {
  const { during, error } = message as ErrorMessage;
  return `${during}: ${error.message}`;
}

/** For `.catch()`, where the work goes on without what failed. */
export function reporting(during: string): (error: unknown) => undefined {
  return (error) => void report(during, error);
}

/** Waits for every step of a clean-up, and reports those that fail. */
export async function attemptAll(during: string, steps: Iterable<unknown>): Promise<void> {
  await Promise.all(Array.from(steps, (step) => Promise.resolve(step).catch(reporting(during))));
}

export function reportTiming(message: TimingMessage): void {
  if (timings.hasSubscribers) timings.publish(message);
}
