import { VmforkError } from '../../base/errors.js';
import type { Reply } from './protocol.js';

/** What an agent can do whose greeting has no list. Such agents live on in snapshots, so this never changes. */
export const baseCapabilities: ReadonlySet<string> = new Set([
  ...['start', 'attach', 'detach', 'output', 'input', 'signal', 'resize', 'listCommands'],
  ...['open', 'create', 'connect', 'read', 'write', 'close'],
  ...['listFiles', 'info', 'makeDir', 'rename', 'remove'],
  ...['afterFork', 'setTime', 'network', 'sync', 'ping'],
]);

/** Those same agents refuse a greeting that lacks this. */
export const baseGreeting = { version: 1 } as const;

export function capabilitiesIn(greeting: Reply): ReadonlySet<string> {
  return greeting.has('capabilities') ? new Set(greeting.texts('capabilities')) : baseCapabilities;
}

export function missingCapability(capability: string): VmforkError {
  const message = `This sandbox's agent lacks the capability "${capability}", since its image is from another version of vmfork. Build the image again.`;
  return new VmforkError('UNSUPPORTED_VERSION', message);
}
