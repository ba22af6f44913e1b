import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import type { Socket } from 'node:net';
import { reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { findTool } from '../base/run-tool.js';
import { deferred, withTimeout } from '../base/waiting.js';
import { hostRules } from './rules.js';
import { nft, toolTimeoutMs } from './tools.js';

export interface HostTable {
  /** Settles when the rules are gone, for whatever reason. */
  ended: Promise<void>;
  close(): Promise<void>;
}

const maxKeptCharacters = 2 ** 16;

/**
 * Adds the host's rules through an nft that stays running until its input closes, as it does when we die.
 * The kernel then removes the table, and until then shields it from a firewall's `flush ruleset`.
 */
export async function holdHostTable(): Promise<HostTable> {
  const table = `vmfork_${randomBytes(6).toString('hex')}`;
  // Detached, so that Ctrl-C cannot take the rules from VMs that still run. With this HOME it keeps no history.
  const child = spawn(await findTool(nft), ['--interactive'], { detached: true, env: { HOME: '/dev/null' } });
  const ready = deferred();
  const ended = new Promise<void>((resolve) => child.once('close', () => resolve()));
  child.on('error', ready.reject);

  const close = async (): Promise<void> => {
    child.ref();
    child.kill('SIGKILL');
    await ended;
  };
  try {
    let listing = '';
    let complaint = '';
    child.stdout.setEncoding('utf8').on('data', (text: string) => {
      listing = listing.slice(-maxKeptCharacters) + text;
      if (listing.includes(`table inet ${table} { # progname`)) ready.resolve();
    });
    child.stderr.setEncoding('utf8').on('data', (text: string) => {
      complaint = (complaint + text).slice(0, maxKeptCharacters);
      child.stdin.end();
    });
    ended.then(() => ready.reject(refusal(complaint)));
    const oneLine = hostRules(table)
      .replace(/\{\n\s*/g, '{ ')
      .replace(/\n\s*/g, '; ');
    child.stdin.on('error', reporting('writing to nft')).write(`add ${oneLine}\nlist table inet ${table}\n`);
    await withTimeout(ready.promise, toolTimeoutMs, () => 'nft did not add the rules for the VM network.');
  } catch (error) {
    await close();
    throw error;
  }
  for (const handle of [child, child.stdin, child.stdout, child.stderr]) (handle as Socket).unref();
  return { ended, close };
}

function refusal(stderr: string): VmforkError {
  const message =
    `nft could not add the rules for the VM network (${stderr.split('\n', 1)[0] || 'it ended early'}). ` +
    'They need nftables 1.0 and Linux 5.12 or later, with its NAT, fib and reject modules.';
  return new VmforkError('TOOL_FAILED', message, { tool: nft.program, stderr });
}
