// Vitest's messages between the outer machine and the emulated host, one to a line.
import { createInterface } from 'node:readline';
import { deserialize, serialize } from 'node:v8';

/**
 * @param {NodeJS.WritableStream} output
 * @param {unknown} message
 */
export function sendMessage(output, message) {
  output.write(`${serialize(message).toString('base64')}\n`);
}

/**
 * @param {NodeJS.ReadableStream} input
 * @param {import('node:events').EventEmitter} receiver emits each as 'message'
 */
export function receiveMessages(input, receiver) {
  createInterface(input)
    .on('line', (line) => receiver.emit('message', deserialize(Buffer.from(line, 'base64'))))
    // The other side has gone, which its exit reports.
    .on('error', () => {});
}
