import { checkInteger, checkOptions, wrongType } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import type { ImageConfig } from '../images/index.js';
import { type CommandLine, commandFields } from './agent/command-requests.js';
import { checkDuration } from './agent/settings.js';

/** A command that exits with 0 once the service is ready, or a port on which it then listens. */
export type ReadyCheck = CommandLine | { port: number };

export interface ServiceOptions {
  /** Runs in the background after `setup`, and so in every sandbox. `true` is the image's ENTRYPOINT and CMD. */
  start?: boolean | CommandLine;
  /** Repeated until it passes. Default: with `start: true` the image's HEALTHCHECK, and otherwise none. */
  ready?: ReadyCheck;
  /** Default: 300 000. */
  readyTimeoutMs?: number;
}

export interface Service {
  start: CommandLine;
  ready?: ReadyCheck;
  readyTimeoutMs: number;
}

export const serviceOptionNames = ['start', 'ready', 'readyTimeoutMs'] as const;

export function checkServiceOptions({ start = false, ready, readyTimeoutMs }: ServiceOptions): void {
  if (start === false && (ready ?? readyTimeoutMs) !== undefined) {
    throw new TypeError('ready and readyTimeoutMs have no effect without start. Give start too.');
  }
  if (typeof start !== 'boolean') checkCommand('start', start, 'true');
  if (typeof ready === 'object' && !Array.isArray(ready)) {
    checkInteger('ready.port', checkOptions('ready', ready as { port: number }, ['port']).port, 1, 65_535);
  } else if (ready !== undefined) checkCommand('ready', ready, '{ port }');
  checkDuration('readyTimeoutMs', readyTimeoutMs ?? 1, 1);
}

/** For one that was stored. */
export function checkService(service: Service): Service {
  checkServiceOptions(service);
  commandFields(service.start);
  return service;
}

export function toService(options: ServiceOptions, config: ImageConfig | undefined): Service | undefined {
  const { start = false, ready, readyTimeoutMs = 300_000 } = options;
  if (start !== true) return start === false ? undefined : { start, ready, readyTimeoutMs };
  const own = [...(config?.entrypoint ?? []), ...(config?.cmd ?? [])];
  if (own.length > 0) return { start: own, ready: ready ?? config?.healthcheck, readyTimeoutMs };
  throw new VmforkError('INVALID_FILE', 'The image has neither ENTRYPOINT nor CMD. Give start a command.');
}

function checkCommand(name: string, value: unknown, alternative: string): void {
  if (value === '' || (typeof value !== 'string' && !Array.isArray(value))) {
    throw wrongType(name, `a command or ${alternative}`, value);
  }
  commandFields(value);
}
