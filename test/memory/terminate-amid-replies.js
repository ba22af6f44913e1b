// Ends a worker while the addon is handing it results, and prints how many of them are left open.
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { MemoryImage } from 'vmfork/memory';
import { descriptors } from './open-files.js';

const opens = 20;

if (isMainThread) {
  const path = process.argv[2];
  const count = () => descriptors(new RegExp(path)).length;
  const worker = new Worker(new URL(import.meta.url), { workerData: path });
  await once(worker, 'message');
  while (count() < opens) await sleep(5);
  await worker.terminate();
  console.log(count());
} else {
  const results = Array.from({ length: opens }, () => MemoryImage.open(workerData));
  globalThis.kept = [results, await Promise.race(results)];
  parentPort.postMessage('busy');
  // The other results queue up behind this, and reach a worker that may no longer run JavaScript.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
}
