// Goes as far as one stage of the engine's life cycle, and ends there in one way, closing nothing.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { request } from 'node:http';
import { connect } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { MemoryImage, saveVmstate } from 'vmfork/memory';
import { holdDrains } from './hold.js';
import { descriptors } from './open-files.js';

const plan = isMainThread ? JSON.parse(process.argv[2]) : workerData;
const at = (name) => join(plan.dir, name);

async function call(socketPath, method, path, body) {
  const [response] = await once(
    request({ socketPath, method, path, agent: false }).end(JSON.stringify(body)),
    'response',
  );
  assert.equal(response.resume().statusCode, 204);
}

async function load(apiSocket, vmstate, server) {
  const mem_backend = { backend_type: 'Uffd', backend_path: server.path };
  await call(apiSocket, 'PUT', '/snapshot/load', { snapshot_path: vmstate, mem_backend, resume_vm: true });
  return server.accept();
}

/** Work that is under way at the end. It may fail, but only with an error of ours. */
const leave = (promise) => promise.catch((error) => assert.equal(error.name, 'VmforkError'));

/** Gives all that it has made. */
async function reach(stage) {
  if (stage === 'opening') return [leave(MemoryImage.open(plan.memoryPath))];
  const image = await MemoryImage.open(plan.memoryPath);
  if (stage === 'copying') {
    return [image.read(0, image.size), image.flatten(at('flat')), image.map({ mode: 'mapped' })].map(leave);
  }
  if (stage === 'viewing') {
    const views = await Promise.all(['lazy', 'mapped'].map((mode) => image.map({ mode })));
    for (const { bytes } of views) bytes.fill(1, 0, 2 ** 20);
    return views;
  }
  const server = await image.serve(at('uffd'));
  if (stage === 'shaking hands') {
    const socket = connect(server.path).on('error', () => {});
    await once(socket, 'connect');
    return [server, socket.unref()];
  }
  const [parentSocket, childSocket] = plan.apiSockets;
  const guest = await load(parentSocket, plan.vmstate, server);
  if (stage === 'serving') return [server, guest];

  await call(parentSocket, 'PATCH', '/vm', { state: 'Paused' });
  await saveVmstate(parentSocket, at('vmstate'));
  if (stage === 'freezing') return [guest.protectAhead(), guest.freeze({ dir: plan.dir })].map(leave);
  const hold = await holdDrains();
  const capture = await guest.freeze({ dir: plan.dir });
  await call(parentSocket, 'PATCH', '/vm', { state: 'Resumed' });
  const child = await load(childSocket, at('vmstate'), await capture.image.serve(at('child')));
  // The gentle endings wait for a drain, and would do so for ever if it stayed held.
  if (stage !== 'draining' || ['an empty event loop', 'collection'].includes(plan.ending)) hold.release();
  if (stage === 'draining') return [capture, child];
  await capture.drained;
  if (stage === 'drained') return [capture, child];
  return [child, capture, guest, server, image].map((resource) => leave(resource.close()));
}

const engineDescriptors = () => descriptors(new RegExp(`${plan.memoryPath}|userfaultfd|vmfork-view`));

async function collect(isDone) {
  for (let round = 0; round < 3 || !isDone(); round++) {
    globalThis.gc();
    await sleep(5);
  }
}

/** Lets the test look at the VMs while this process is still there. */
async function report() {
  console.log('reached');
  await once(process.stdin.resume(), 'end');
}

const endings = {
  'an empty event loop': () => reach(plan.stage),
  'process.exit()': async () => {
    await reach(plan.stage);
    process.exit(0);
  },
  SIGKILL: async () => {
    await reach(plan.stage);
    process.kill(process.pid, 'SIGKILL');
  },
  'worker.terminate()': async () => {
    const worker = new Worker(new URL(import.meta.url), { workerData: plan });
    await once(worker, 'message');
    await worker.terminate();
    assert.deepEqual(engineDescriptors(), []);
    await report();
  },
  collection: async () => {
    await reach(plan.stage).then(() => {});
    // A server or a guest stays in service, and keeps its image, whether or not anyone refers to it.
    await collect(() => plan.isServing || engineDescriptors().length === 0);
    await report();
  },
};

if (isMainThread) await endings[plan.ending]();
else {
  globalThis.kept = await reach(plan.stage);
  parentPort.on('message', () => {}).postMessage('reached');
}
