// The gateway as a process of its own. It ends when `vmfork serve` lets go of it, or dies.
import type { Server, Socket } from 'node:net';
import { flattenError } from '../../base/errors.js';
import { type Gateway, startGateway } from '../gateway.js';
import type { GatewaySettings } from '../settings.js';
import { keepHeapFlat } from './heap.js';
import { openLog } from './log.js';
import type { FromGateway, ToGateway } from './messages.js';

const closeTimeoutMs = 5000;
let gateway: Gateway | undefined;

function answer(message: FromGateway): void {
  process.send?.(message, () => message.error && process.exit(1));
}

async function start(settings: GatewaySettings, listener: Server): Promise<void> {
  const log = openLog('gateway', settings.logLevel);
  process.on('uncaughtException', (error) => {
    log.fatal({ stack: error.stack }, 'The gateway crashed');
    process.exit(1);
  });
  gateway = await startGateway(settings, listener);
  keepHeapFlat();
  answer({});
}

async function stop(): Promise<void> {
  setTimeout(() => process.exit(1), closeTimeoutMs);
  await gateway?.close();
  process.exit(0);
}

process.title = 'vmfork gateway';
process.once('disconnect', stop).once('SIGTERM', stop);
process.on('message', (message: ToGateway, handle) => {
  if (message !== 'connection') {
    start(message.settings, handle as Server).catch((error) => answer({ error: flattenError(error) }));
  } else if (handle) gateway?.accept(handle as Socket);
});
