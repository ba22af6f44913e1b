import { VmforkError } from '../base/errors.js';
import { checkLimits, type Limits } from '../firecracker/cgroups.js';
import { checkNetworkOptions, closedNetwork, type NetworkOptions } from '../network/index.js';
import type { VmSpec } from './spec.js';

/** What the host sets up around a VM, which can therefore differ from its snapshot's. Default: inherited. */
export interface VmEnvironment {
  /** `false` closes everything. Anything else needs a VM that has a network device. */
  network?: boolean | NetworkOptions;
  limits?: Limits;
}

/** Gives a copy with only what is set. */
export function checkEnvironment({ network, limits }: VmEnvironment): VmEnvironment {
  return {
    ...(network !== undefined && {
      network: typeof network === 'boolean' ? network : checkNetworkOptions(network),
    }),
    ...(limits !== undefined && { limits: checkLimits(limits) }),
  };
}

export function withEnvironment(spec: VmSpec, { network, limits = spec.limits }: VmEnvironment): VmSpec {
  return {
    ...spec,
    network: networkFor(spec, network),
    limits: Object.keys(limits ?? {}).length > 0 ? limits : undefined,
  };
}

/** Firecracker cannot load a snapshot without one of its devices, or with one more. */
export function networkFor(spec: VmSpec, wanted: VmEnvironment['network']): NetworkOptions | undefined {
  if (wanted === undefined) return spec.network;
  if (wanted === false) return spec.network && closedNetwork;
  if (spec.network) return wanted === true ? {} : wanted;
  const message =
    'This VM has no network device, and none can be added. Boot, build or create its first ancestor with a network.';
  throw new VmforkError('UNSUPPORTED', message);
}
