import type { OperationName } from '../api/routes.js';
import type { Operations } from './call.js';
import { commands } from './commands.js';
import { files } from './files.js';
import { guests } from './guests.js';
import { lineage } from './lineage.js';
import { machine } from './machine.js';
import { snapshots } from './snapshots.js';
import { starts } from './starts.js';
import { vms } from './vms.js';

/** The server answers `cancel` itself. */
export type ServedName = Exclude<OperationName, 'cancel'>;

export const operations: Operations<ServedName> = {
  ...{ ...starts, ...vms, ...snapshots, ...lineage, ...commands, ...files, ...guests, ...machine },
};
