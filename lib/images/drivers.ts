import { basename } from 'node:path';
import { VmforkError } from '../base/errors.js';
import { type Input, readWhole, wholeFile } from './compression.js';
import { findText } from './kernel-image.js';
import { type KernelModule, moduleName, readModule } from './kernel-module.js';
import type { Kernel, ModuleFile } from './kernel-source.js';

export interface Drivers {
  /** Each after those that it depends on. */
  modules: KernelModule[];
  /** Whether the kernel can mount the root from a pmem device with DAX. */
  supportsDax: boolean;
}

interface Driver {
  name: string;
  need: 'boot' | 'dax' | 'optional';
  /** Text that a kernel contains only if the driver is built in. A bare vmlinux comes with no list. */
  marker?: string;
}

const drivers: readonly Driver[] = [
  { name: 'virtio_mmio', need: 'boot', marker: 'virtio-mmio\0' },
  { name: 'virtio_pci', need: 'optional' },
  { name: 'virtio_blk', need: 'boot', marker: 'virtio_blk\0' },
  { name: 'nd_pmem', need: 'dax', marker: 'nd_pmem\0' },
  { name: 'virtio_pmem', need: 'dax', marker: 'virtio_pmem\0' },
  { name: 'virtio_net', need: 'optional' },
  { name: 'vmw_vsock_virtio_transport', need: 'boot', marker: 'vmw_vsock_virtio_transport\0' },
  { name: 'virtio_balloon', need: 'optional' },
  { name: 'virtio_rng', need: 'optional' },
  // It reseeds the random generator of a guest that was restored or forked.
  { name: 'vmgenid', need: 'optional' },
  // ext4 asks for this one by algorithm when it mounts, so it is not among its dependencies.
  { name: 'crc32c_generic', need: 'optional' },
  { name: 'ext4', need: 'boot', marker: 'EXT4-fs' },
  { name: 'overlay', need: 'boot', marker: 'overlayfs: ' },
];

export const driverNames: readonly string[] = drivers.map(({ name }) => name);

/** ext4 has this complaint only when it was built without CONFIG_FS_DAX. */
const noDaxMarker = 'dax option not supported';

/** Picks the modules that a guest needs, or says which drivers the kernel lacks. */
export async function selectDrivers(
  kernel: Kernel,
  signal: AbortSignal | undefined,
  extraModules: readonly string[] = [],
): Promise<Drivers> {
  const files = new Map<string, ModuleFile>();
  for (const [file, path] of kernel.moduleFiles) {
    if (/\.ko(\.\w+)?$/.test(file)) files.set(moduleName(file), path);
  }
  const builtIn = await builtInDrivers(kernel, signal);
  const absent = drivers.filter(({ name }) => !builtIn.has(name) && !files.has(name));
  const missing = absent.filter(({ need }) => need === 'boot').map(({ name }) => name);
  if (missing.length > 0) throw lacking(kernel, missing);

  const modules: KernelModule[] = [];
  const visited = new Set(builtIn);
  async function include(name: string): Promise<void> {
    if (visited.has(name)) return;
    visited.add(name);
    const path = files.get(name);
    if (!path) throw lacking(kernel, [name]);
    const module = await readModule(
      name,
      await inputOf(path, `The module ${name} of ${kernel.label}`),
      signal,
    );
    if (module.release !== kernel.release) {
      const message = `The module ${name} is for Linux ${module.release}, but ${kernel.label} is ${kernel.release}. Set modules to that kernel's own.`;
      throw new VmforkError('INVALID_FILE', message);
    }
    for (const dependency of module.dependencies) await include(dependency);
    modules.push(module);
  }
  for (const driver of drivers) if (!absent.includes(driver)) await include(driver.name);
  for (const given of extraModules) {
    const name = moduleName(given);
    if (files.has(name)) await include(name);
    else if (!builtIn.has(name) && !(await hasInitcall(kernel, name))) throw unknownModule(kernel, given);
  }

  const ext4 = modules.find(({ name }) => name === 'ext4') ?? kernel;
  return {
    modules,
    supportsDax: !absent.some(({ need }) => need === 'dax') && (await findText(ext4.elf, noDaxMarker)) === -1,
  };
}

async function inputOf(file: ModuleFile, label: string): Promise<Input> {
  return { ...(typeof file === 'string' ? await wholeFile(file) : file), label };
}

async function builtInDrivers(
  { elf, label, moduleFiles }: Kernel,
  signal: AbortSignal | undefined,
): Promise<Set<string>> {
  const list = moduleFiles.get('modules.builtin');
  if (list) {
    const text = await readWhole(await inputOf(list, `The list of built-in modules of ${label}`), signal);
    return new Set(
      text
        .toString()
        .split('\n')
        .map((path) => moduleName(basename(path))),
    );
  }
  const found = new Set<string>();
  for (const { name, marker } of drivers) {
    if (marker && (await findText(elf, marker)) !== -1) found.add(name);
  }
  return found;
}

/** A vmlinux that is not stripped has a symbol for the start of each built-in module, which bears its name. */
async function hasInitcall({ elf }: Kernel, name: string): Promise<boolean> {
  return (await findText(elf, `__initcall__kmod_${name}__`)) !== -1;
}

function unknownModule({ label, release, moduleFiles }: Kernel, name: string): VmforkError {
  const remedy =
    moduleFiles.size === 0
      ? `No modules were found for it. Use a kernel that has this one, or set modules to its lib/modules/${release} directory.`
      : 'Check the name in extraModules, or use a kernel that has it.';
  return new VmforkError('NOT_FOUND', `${label} has no module ${name}. ${remedy}`, { module: name });
}

function lacking({ label, release, moduleFiles }: Kernel, missing: string[]): VmforkError {
  const remedy =
    moduleFiles.size === 0
      ? `No modules were found for it. Set modules to its lib/modules/${release} directory.`
      : "Use a kernel that has them, such as Debian's cloud kernel.";
  const message = `${label} lacks drivers that a sandbox needs: ${missing.join(', ')}. ${remedy}`;
  return new VmforkError('UNSUPPORTED', message, { missing });
}
