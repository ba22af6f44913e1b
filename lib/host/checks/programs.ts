// Firecracker, and the programs that networks and images need.
import type { VmforkError } from '../../base/errors.js';
import { findOnPath, type Tool } from '../../base/run-tool.js';
import { findFirecracker, isAtLeast, oldestSandboxVersion } from '../../firecracker/binary.js';
import { checkNetworkSupport } from '../../network/preflight.js';
import { networkTools } from '../../network/tools.js';
import { asRoot, install, type Machine, Problem } from './machine.js';

export async function checkFirecracker(given: string | undefined): Promise<string> {
  const { description, path } = await findFirecracker(given);
  return `${description} at ${path}`;
}

export async function checkSandboxVersion(given: string | undefined): Promise<string> {
  const { version } = await findFirecracker(given).catch(() => {
    throw new Problem('Not tried, since there is no Firecracker.');
  });
  if (isAtLeast(version, oldestSandboxVersion)) return `Firecracker ${version} is new enough for them.`;
  // The cache comes after PATH, so a download alone would change nothing.
  const fix = 'export VMFORK_FIRECRACKER="$(npx vmfork setup --no-kernel)"';
  throw new Problem(`They need Firecracker ${oldestSandboxVersion}, and this is ${version}.`, [fix]);
}

export async function checkNetwork(machine: Machine): Promise<string> {
  await checkNetworkSupport().catch(async (error: VmforkError) => {
    if (error.code === 'TOOL_MISSING') await checkTools(machine, networkTools);
    if (error.code === 'PERMISSION_DENIED' && machine.uid !== 0)
      throw new Problem(error.message, ['sudo -s']);
    throw new Problem(error.message, asRoot(Array.isArray(error.commands) ? error.commands : []));
  });
  return 'Privileges, tools, forwarding and the firewall allow it.';
}

export async function checkImageTools(machine: Machine): Promise<string> {
  // Loaded late, since it brings the tar library with it.
  const { imageTools } = await import('../../images/tools.js');
  return checkTools(machine, imageTools);
}

async function checkTools(machine: Machine, tools: readonly Tool[]): Promise<string> {
  const names = (some: readonly Tool[]): string => some.map(({ program }) => program).join(', ');
  const missing: Tool[] = [];
  for (const tool of tools) if (!(await findOnPath(tool.program))) missing.push(tool);
  if (missing.length === 0) return `Found ${names(tools)}.`;
  const packages = missing.map(({ debianPackage }) => debianPackage);
  throw new Problem(`Not installed: ${names(missing)}.`, install(machine, packages));
}
