import { setTimeout as sleep } from 'node:timers/promises';
import { native } from '../base/native.js';
import type { Handle } from '../base/native-types.js';

const fullPipeRetryMs = 5;

/** Passes on what a pipe gives until its other end closes, and then closes ours. */
export async function pump(pipe: Handle<'pipe'>, receive: (chunk: Buffer) => void): Promise<void> {
  try {
    for (;;) {
      // One read for each turn of the event loop, however much a guest prints.
      await native().whenReadable(pipe);
      const chunk = native().readPipe(pipe);
      if (chunk === null) return;
      if (chunk.length > 0) receive(chunk);
    }
  } finally {
    native().drop(pipe);
  }
}

/** Resolves when the pipe has taken all of the bytes, or its reader has gone. */
export async function writeAll(
  pipe: Handle<'pipe'>,
  bytes: Uint8Array,
  isOpen: () => boolean,
): Promise<void> {
  for (let rest = bytes; isOpen(); await sleep(fullPipeRetryMs, undefined, { ref: false })) {
    rest = rest.subarray(native().writePipe(pipe, rest) ?? rest.length);
    if (rest.length === 0) return;
  }
}
