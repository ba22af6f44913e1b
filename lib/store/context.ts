import { join } from 'node:path';
import { Lease } from '../base/lease.js';
import type { Activity } from './activity.js';
import type { Database } from './database/client.js';
import type { Origin } from './origin.js';

/** What every part of an open store needs. */
export interface StoreContext {
  dir: string;
  scratchDir: string;
  /** Names this process in the records. It is the scratch directory's own name. */
  lease: string;
  origin: Origin | undefined;
  database: Database;
  activity: Activity;
}

export async function isLeaseAlive(context: StoreContext, lease: string): Promise<boolean> {
  return lease === context.lease || Lease.isAlive(join(context.dir, 'scratch', lease));
}
