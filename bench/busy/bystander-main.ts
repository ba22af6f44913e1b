// The baseline's process: a host that has nothing to do but to pause its one VM.
import { Host } from 'vmfork';
import { answer } from '../second-process.js';
import { Bystander, type PauseRequest } from './bystander.js';

const [firecracker, dir] = process.argv.slice(2);
const opening = Host.open({ firecracker, dir });
const restoring = opening.then(async (host) => {
  const bystander = await Bystander.restore(host);
  await host.warm();
  return bystander;
});
answer(async (request: PauseRequest) => (await restoring).pause(request));
process.on('disconnect', async () => (await opening).close());
