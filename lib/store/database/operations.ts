// What the worker does on request. Each takes the connection first.
export { removeOrphans } from './files.js';
export { markLost, runOwners, writeHistory } from './history.js';
export {
  checkNameFree,
  deleteSnapshot,
  describeSnapshot,
  findSnapshot,
  keepSnapshot,
  listSnapshots,
} from './names.js';
export {
  ancestors,
  commonAncestor,
  findNodes,
  getNode,
  pruneNodes,
  roots,
  updateNode,
  withDescendants,
} from './queries.js';
export { findMergeCandidate, layersSharedBeyond, restack } from './stacks.js';
export { hasState, readState, storedFiles, storedStateIds, totals } from './states.js';
export {
  findSuspended,
  listSuspended,
  markWoken,
  removeSuspended,
  setClaim,
  suspendedRows,
  suspendVm,
} from './suspended.js';
