// vmfork/sandbox, as the examples get it. Only buildImage is replaced, since it needs a registry and Linux.
import { probeGuest } from 'vmfork/testing';
import { checkBuildOptions } from '#lib/sandbox/build-options.js';
import { toLabels } from '#lib/sandbox/label.js';

export * from 'vmfork/sandbox';

/** Checks the options as the real one does, and keeps a simulated guest under the name. */
export async function buildImage(host, options) {
  checkBuildOptions(options);
  const labels = toLabels({ envs: {}, settings: {}, positions: [] });
  const vm = await host.boot({ ...probeGuest, memoryMiB: 16, vsock: true, labels });
  await (await vm.snapshot({ name: options.name, replace: options.replace })).close();
  await vm.close();
}
