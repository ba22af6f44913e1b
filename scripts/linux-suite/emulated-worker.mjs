// Vitest's worker, inside the emulated host. See emulated-pool.mjs.
import { EventEmitter } from 'node:events';
import { Socket } from 'node:net';
import { init, runBaseTests, setupEnvironment } from 'vitest/worker';
import { receiveMessages, sendMessage } from './messages.mjs';

const inbox = new EventEmitter();
const output = new Socket({ fd: 4, readable: false });
receiveMessages(new Socket({ fd: 3, writable: false }), inbox);

init({
  post: (message) => sendMessage(output, message),
  on: (listener) => inbox.on('message', listener),
  off: (listener) => inbox.off('message', listener),
  runTests: (state, traces) => runBaseTests('run', state, traces),
  collectTests: (state, traces) => runBaseTests('collect', state, traces),
  setup: setupEnvironment,
});
sendMessage(output, 'ready');
