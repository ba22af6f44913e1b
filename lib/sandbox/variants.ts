// A snapshot's memory, processors and devices are fixed. So an image's drives are booted once more for each
// other machine that is asked for, or on a host that cannot restore it, and the result is kept beside the image.
import { unless, VmforkError } from '../base/errors.js';
import { Turns } from '../base/turns.js';
import { abortable, ended, type WaitOptions } from '../base/waiting.js';
import type { Host, Snapshot, Vm } from '../index.js';
import { closedNetwork } from '../network/index.js';
import { differencesOf } from '../store/index.js';
import { fromJson, type VmSpec } from '../vm/spec.js';
import { bootGuest } from './guest.js';
import { labelOf, labelsOf, type Recipe } from './label.js';
import { startService, stopProcesses } from './service.js';
import { VmClient } from './vm-client.js';

export interface Machine {
  memoryMiB: number;
  vcpus: number;
  hasNetwork: boolean;
}

const maxStemCharacters = 200;
/** By name, so that sandboxes that are created at once wait for one boot. */
const booting = new WeakMap<Host, Turns>();

/** Gives a new handle of the image on that machine, or nothing if the image is on it already. */
export async function variantFor(
  host: Host,
  image: Snapshot,
  wanted: Partial<Machine>,
  { signal }: WaitOptions,
): Promise<Snapshot | undefined> {
  const isForeign = !suits(host, image);
  if (isForeign ? !canBootAgain(image) : !wanted.memoryMiB && !wanted.vcpus && !wanted.hasNetwork)
    return undefined;
  const spec = fromJson(image.state.machine);
  const { memoryMiB = spec.memoryMiB, vcpus = spec.vcpus } = wanted;
  const hasNetwork = Boolean(spec.network || wanted.hasNetwork);
  if (
    !isForeign &&
    memoryMiB === spec.memoryMiB &&
    vcpus === spec.vcpus &&
    hasNetwork === Boolean(spec.network)
  )
    return undefined;
  const recipe = recipeOf(image);
  const stem = image.name && image.name.length <= maxStemCharacters ? image.name : image.id;
  const name = `${stem}@${memoryMiB}M-${vcpus}cpu${hasNetwork ? '-net' : ''}`;

  const turns = booting.get(host) ?? new Turns();
  booting.set(host, turns);
  const opening = abortable(turns.after(name), signal).then(
    async () =>
      (await findVariant(host, name, image, signal)) ??
      (await bootVariant(host, image, {
        name,
        recipe,
        spec,
        machine: { memoryMiB, vcpus, hasNetwork },
        signal,
      })),
  );
  // A caller that gives up leaves at once, but the next still waits for those before it.
  void turns.run([name], () => ended(opening));
  return opening;
}

export function canBootAgain(image: Snapshot): boolean {
  const { recipe } = labelOf(image);
  return recipe !== undefined && recipe.volatile === undefined && image.state.files.kernel !== undefined;
}

function suits(host: Host, snapshot: Snapshot): boolean {
  return differencesOf(snapshot.state.origin, host.origin).length === 0;
}

function recipeOf(image: Snapshot): Recipe {
  const { recipe } = labelOf(image);
  if (recipe && canBootAgain(image)) return recipe;
  const obstacle =
    recipe && image.state.files.kernel
      ? `That boot would lose ${recipe.volatile}`
      : 'Only an image from buildImage can be booted again, and not one of vmfork 0.1.0';
  const message = `Another memoryMiB or vcpus, or a first network, needs another boot of ${JSON.stringify(image.name ?? image.id)}. ${obstacle}. Build the image with those options.`;
  throw new VmforkError('UNSUPPORTED', message);
}

/** One of an image that has been replaced since is not found, nor one from before an upgrade of this host. */
async function findVariant(
  host: Host,
  name: string,
  image: Snapshot,
  signal: AbortSignal | undefined,
): Promise<Snapshot | undefined> {
  const found = await host.snapshots.get(name, { local: true, signal }).catch(unless('NOT_FOUND'));
  if (!found) return undefined;
  const variantOf = labelsOf(found)?.variantOf;
  if (variantOf === image.id && suits(host, found)) return found;
  await found.close();
  if (variantOf !== undefined) return undefined;
  const message = `The name ${JSON.stringify(name)} is needed for that image on another machine. Keep its snapshot under another, and delete this one.`;
  throw new VmforkError('ALREADY_EXISTS', message, { snapshot: name });
}

interface VariantPlan extends WaitOptions {
  name: string;
  recipe: Recipe;
  spec: VmSpec;
  machine: Machine;
}

async function bootVariant(host: Host, image: Snapshot, plan: VariantPlan): Promise<Snapshot> {
  const { name, recipe, spec, signal } = plan;
  const { memoryMiB, vcpus, hasNetwork } = plan.machine;
  const label = { ...labelOf(image), recipe };
  const { kernel, initrd } = image.state.files;
  await Promise.all([kernel?.fetch(signal), initrd?.fetch(signal)]);
  // Where it cannot run, its disk is as after a power cut, but its build has flushed that.
  await using stopped = suits(host, image) ? await shutDown(host, image, signal) : undefined;
  const [vm, agent] = await bootGuest(host, {
    ...{ label, memoryMiB, vcpus, signal },
    kernel: kernel?.path as string,
    initrd: initrd?.path,
    drivesOf: (stopped ?? image).state,
    network: hasNetwork && (spec.network ?? closedNetwork),
    limits: spec.limits,
    balloon: spec.discards,
    bootTimeoutMs: label.settings.requestTimeoutMs,
  });
  await using _vm = vm;
  if (recipe.service) agent.label.servicePid = await startService(agent, recipe.service, { signal });
  await agent.sync({ signal, requestTimeoutMs: 0 });
  vm.labels.variantOf = image.id;
  return await vm.snapshot({ name, replace: true, signal });
}

/** Gives the image with its service stopped and its disk consistent, as `docker stop` would leave it. */
async function shutDown(host: Host, image: Snapshot, signal: AbortSignal | undefined): Promise<Snapshot> {
  await using fork = await host.restore(image, { signal });
  const vm = fork.children[0] as Vm;
  const agent = VmClient.of(vm);
  agent.configure({ envs: {}, settings: { lifetimeMs: 0 } });
  await agent.settle(signal);
  await stopProcesses(agent, { graceful: true, signal });
  await agent.sync({ signal, requestTimeoutMs: 0 });
  return await vm.checkpoint({ signal });
}
