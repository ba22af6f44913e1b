import { findTool, runTool, type Tool, type ToolOptions } from '../base/run-tool.js';

export const ip: Tool = { program: 'ip', debianPackage: 'iproute2' };
export const nft: Tool = { program: 'nft', debianPackage: 'nftables' };
export const unshare: Tool = { program: 'unshare', debianPackage: 'util-linux' };
export const nsenter: Tool = { program: 'nsenter', debianPackage: 'util-linux' };
export const networkTools: readonly Tool[] = [ip, nft, unshare, nsenter];

/** Each answers at once, unless the kernel's lock on network settings is stuck. */
export const toolTimeoutMs = 60_000;

/** Runs a tool in this process's network namespace. Its complaints are in English, since some are matched. */
export function runOnHost(tool: Tool, args: readonly string[], options?: ToolOptions): Promise<string> {
  return runTool(tool, args, { timeoutMs: toolTimeoutMs, env: { LC_ALL: 'C' }, ...options });
}

/** Runs a tool in the network namespace at `path`. */
export async function runInside(
  path: string,
  tool: Tool,
  args: readonly string[],
  options?: ToolOptions,
): Promise<string> {
  return runOnHost(nsenter, [`--net=${path}`, '--', await findTool(tool), ...args], options);
}
