import type { Session } from './agent/session.js';
import { checkRequestOptions, type RequestOptions } from './agent/settings.js';

/** What the guest's kernel counts. The two counters start again at each create, fork and rollback. */
export interface SandboxMetrics {
  /** The time that its processors were busy, in steps of 10 ms. */
  cpuMs: number;
  /** The processes that were killed for lack of memory. */
  oomKills: number;
  /** Without the caches that can be dropped. */
  memoryUsedBytes: number;
  memoryTotalBytes: number;
  /** What was written. The image's layers do not count. */
  diskUsedBytes: number;
  diskTotalBytes: number;
}

export async function readMetrics(session: Session, options: RequestOptions): Promise<SandboxMetrics> {
  const reply = await session.request('metrics', {}, checkRequestOptions(options));
  return {
    cpuMs: reply.integer('cpuMs'),
    oomKills: reply.integer('oomKills'),
    memoryUsedBytes: reply.integer('memoryUsedBytes'),
    memoryTotalBytes: reply.integer('memoryTotalBytes'),
    diskUsedBytes: reply.integer('diskUsedBytes'),
    diskTotalBytes: reply.integer('diskTotalBytes'),
  };
}
