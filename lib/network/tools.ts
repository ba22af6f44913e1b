import { findTool, runTool, type Tool, type ToolOptions } from '../base/run-tool.js';

export const ip: Tool = { program: 'ip', debianPackage: 'iproute2' };
export const nft: Tool = { program: 'nft', debianPackage: 'nftables' };
export const unshare: Tool = { program: 'unshare', debianPackage: 'util-linux' };
export const nsenter: Tool = { program: 'nsenter', debianPackage: 'util-linux' };

/** Runs a tool in the network namespace at `path`. */
export async function runInside(
  path: string,
  tool: Tool,
  args: readonly string[],
  options?: ToolOptions,
): Promise<string> {
  return runTool(nsenter, [`--net=${path}`, '--', await findTool(tool), ...args], options);
}
