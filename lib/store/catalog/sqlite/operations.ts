// What a worker does on request. Each takes the connection first.
export { removeOrphans, removeUnlisted } from './files.js';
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
  findPrunable,
  getNode,
  pruneNodes,
  roots,
  updateNode,
  withDescendants,
} from './queries.js';
export { findMergeCandidate, layersSharedBeyond, restack } from './stacks.js';
export { hasState, loadParser, readState, storedFiles, storedStateIds, totals } from './states.js';
export {
  findSuspended,
  listSuspended,
  listWoken,
  markWoken,
  removeSuspended,
  setClaim,
  suspendVm,
} from './suspended.js';
