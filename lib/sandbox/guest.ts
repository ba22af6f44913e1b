import { abortable, type WaitOptions } from '../base/waiting.js';
import { type BootOptions, guestNetwork, type Host, type Vm } from '../index.js';
import { Commands } from './commands.js';
import { Files } from './files.js';
import { type Label, type Recipe, toLabels } from './label.js';
import { VmClient } from './vm-client.js';

export interface GuestPlan
  extends Pick<
      BootOptions,
      'kernel' | 'initrd' | 'drives' | 'drivesOf' | 'memoryMiB' | 'vcpus' | 'network' | 'limits' | 'balloon'
    >,
    WaitOptions {
  label: Omit<Label, 'positions'> & { recipe: Recipe };
  bootTimeoutMs?: number;
}

/** Linux reports only free runs of 2 MiB by default. These are 64 KiB, from Linux 6.2. */
const reportingArgs = ' page_reporting.page_reporting_order=4';

/** Boots Linux with the agent, and sets up its network and mounts. */
export async function bootGuest(host: Host, plan: GuestPlan): Promise<[Vm, VmClient]> {
  const { label, bootTimeoutMs, ...machine } = plan;
  const { signal } = plan;
  // The lifetime is for the image's sandboxes, and must not cut the build short.
  const { lifetimeMs = 0, ...settings } = label.settings;
  const balloon = plan.balloon ?? (await staysLiveWithBalloon(host, signal));
  const vm = await host.boot({
    ...{ ...machine, balloon, vsock: true, entropy: true },
    bootArgs: label.recipe.bootArgs + (balloon ? reportingArgs : ''),
    ready: 'vmfork-agent ready',
    readyTimeoutMs: bootTimeoutMs,
    labels: toLabels({ ...label, settings, owner: undefined, positions: [] }),
  });
  try {
    const agent = VmClient.of(vm);
    await agent.settle(signal);
    agent.label.settings.lifetimeMs = lifetimeMs;
    if (plan.network) {
      const { address, prefix, gateway, dns } = guestNetwork;
      await agent.configureNetwork({ address, prefix, gateway, dns: [dns], signal });
    }
    for (const { device, at } of label.recipe.mounts) {
      await new Files(agent).makeDir(at, { user: 'root', signal });
      await new Commands(agent).run(['mount', '-o', 'ro', device, at], { user: 'root', signal });
    }
    return [vm, agent];
  } catch (error) {
    await vm.close();
    throw error;
  }
}

async function staysLiveWithBalloon(host: Host, signal: AbortSignal | undefined): Promise<boolean> {
  const { whyNotLive, whyUnguarded } = await abortable(host.abilities(), signal);
  return whyNotLive === undefined && whyUnguarded === undefined;
}
