import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, VmforkError } from '../base/errors.js';
import { programPath } from '../base/programs.js';
import type { BuildCache } from './cache.js';
import { type DefaultKernel, withRemedy } from './default-kernel.js';
import { driverNames, selectDrivers } from './drivers.js';
import { guestInitrd } from './initrd.js';
import { moduleName } from './kernel-module.js';
import { isKernelPackage, openKernel } from './kernel-source.js';
import type { Workspace } from './workspace.js';

export interface KernelFiles {
  kernel: string;
  initrd: string;
  /** Whether the kernel can mount a root from pmem. */
  supportsDax: boolean;
}

interface KernelChoice {
  kernel: string;
  /** Set if the caller named no kernel. */
  found?: DefaultKernel;
  modules?: string;
  extraModules?: readonly string[];
  agent?: string;
}

const names = { kernel: 'vmlinux', initrd: 'initrd.cpio', dax: 'dax' } as const;

/** Makes the uncompressed kernel and its initrd in the workspace. */
export async function makeKernelFiles(
  choice: KernelChoice,
  workspace: Workspace,
  cache: BuildCache | undefined,
): Promise<KernelFiles> {
  const agent = await readAgent(choice.agent);
  return findOrWriteFiles(choice, agent, workspace, cache).catch((error: unknown) => {
    throw choice.found ? withRemedy(choice.found, error) : error;
  });
}

async function findOrWriteFiles(
  choice: KernelChoice,
  agent: Buffer,
  workspace: Workspace,
  cache: BuildCache | undefined,
): Promise<KernelFiles> {
  const make = (): Promise<string> => writeFiles(choice, agent, workspace);
  let dir: string;
  // A package takes seconds to unpack, and unlike a directory of modules it is quick to recognise.
  if (cache && choice.modules === undefined && (await isKernelPackage(choice.kernel))) {
    const extras = (choice.extraModules ?? []).map(moduleName);
    const hash = createHash('sha256').update(`${driverNames} ${extras} ${agent.length} `).update(agent);
    for await (const chunk of createReadStream(choice.kernel, { highWaterMark: 2 ** 20 })) hash.update(chunk);
    const [key, all] = [`kernel1-${hash.digest('hex')}`, Object.values(names)];
    dir = (await cache.take(key, all)) ?? (await cache.share(key, await make(), all));
  } else dir = await make();
  const supportsDax = (await readFile(join(dir, names.dax), 'utf8')) === 'true';
  return { kernel: join(dir, names.kernel), initrd: join(dir, names.initrd), supportsDax };
}

async function writeFiles(choice: KernelChoice, agent: Buffer, workspace: Workspace): Promise<string> {
  const kernel = await openKernel(choice.kernel, choice.modules, workspace);
  const { modules, supportsDax } = await selectDrivers(kernel, workspace.signal, choice.extraModules);
  const dir = await workspace.newDirectory();
  await writeFile(join(dir, names.kernel), kernel.elf);
  await writeFile(join(dir, names.initrd), guestInitrd(agent, modules));
  await writeFile(join(dir, names.dax), String(supportsDax));
  return dir;
}

async function readAgent(path: string | undefined): Promise<Buffer> {
  return readFile(path ?? programPath('vmfork-agent')).catch((cause: unknown) => {
    if (path !== undefined || !hasCode(cause, 'ENOENT')) throw cause;
    throw new VmforkError('NOT_BUILT', "vmfork's guest agent is not built. Run npm rebuild vmfork.", {
      cause,
    });
  });
}
