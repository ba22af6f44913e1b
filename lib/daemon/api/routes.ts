// Where each operation of the daemon's API lies. It loads nothing, so that a command starts quickly.

export interface Route {
  method: 'GET' | 'POST' | 'PUT' | 'PATCH' | 'DELETE';
  path: string;
  /** Its request's body is bytes, so its arguments are in the query. */
  takes?: 'bytes';
  /** Default: one JSON value. `events` are lines of JSON, and `tunnel` is an upgrade to a raw connection. */
  gives?: 'bytes' | 'events' | 'tunnel';
  /** It names files or sockets of the host, so only the store's owner may use it, and no gateway passes it on. */
  isLocal?: true;
}

const vm = '/v1/vms/{vm}';

export const routes = {
  health: { method: 'GET', path: '/v1/health' },
  stats: { method: 'GET', path: '/v1/stats' },
  cancel: { method: 'DELETE', path: '/v1/requests/{request}', isLocal: true },
  boot: { method: 'POST', path: '/v1/boots', isLocal: true },
  build: { method: 'POST', path: '/v1/builds', gives: 'events', isLocal: true },

  listVms: { method: 'GET', path: '/v1/vms' },
  restore: { method: 'POST', path: '/v1/vms' },
  getVm: { method: 'GET', path: vm },
  updateVm: { method: 'PATCH', path: vm },
  kill: { method: 'DELETE', path: vm },
  fork: { method: 'POST', path: `${vm}/forks` },
  suspend: { method: 'POST', path: `${vm}/suspend` },
  wake: { method: 'POST', path: `${vm}/wake` },
  rollback: { method: 'POST', path: `${vm}/rollback` },
  checkpoint: { method: 'POST', path: `${vm}/checkpoints` },
  snapshot: { method: 'POST', path: `${vm}/snapshots` },
  metrics: { method: 'GET', path: `${vm}/metrics` },
  changes: { method: 'GET', path: `${vm}/changes` },
  readConsole: { method: 'GET', path: `${vm}/console`, gives: 'events' },
  writeConsole: { method: 'POST', path: `${vm}/console` },
  connectPort: { method: 'GET', path: `${vm}/ports/{port}`, gives: 'tunnel', isLocal: true },

  run: { method: 'POST', path: `${vm}/run` },
  listCommands: { method: 'GET', path: `${vm}/commands` },
  startCommand: { method: 'POST', path: `${vm}/commands`, gives: 'events' },
  followCommand: { method: 'GET', path: `${vm}/commands/{pid}`, gives: 'events' },
  sendInput: { method: 'POST', path: `${vm}/commands/{pid}/input`, takes: 'bytes' },
  signalCommand: { method: 'POST', path: `${vm}/commands/{pid}/signal` },
  resizeTerminal: { method: 'PUT', path: `${vm}/commands/{pid}/size` },

  readFile: { method: 'GET', path: `${vm}/files`, gives: 'bytes' },
  writeFile: { method: 'PUT', path: `${vm}/files`, takes: 'bytes' },
  removeFile: { method: 'DELETE', path: `${vm}/files` },
  fileInfo: { method: 'GET', path: `${vm}/files/info` },
  listFiles: { method: 'GET', path: `${vm}/files/list` },
  makeDir: { method: 'POST', path: `${vm}/files/directories` },
  makeLink: { method: 'POST', path: `${vm}/files/links` },
  moveFile: { method: 'POST', path: `${vm}/files/moves` },
  watchDir: { method: 'GET', path: `${vm}/files/events`, gives: 'events' },

  listSnapshots: { method: 'GET', path: '/v1/snapshots' },
  getSnapshot: { method: 'GET', path: '/v1/snapshots/{snapshot}' },
  nameSnapshot: { method: 'POST', path: '/v1/snapshots/{snapshot}/names' },
  pushSnapshot: { method: 'POST', path: '/v1/snapshots/{snapshot}/push' },
  deleteSnapshot: { method: 'DELETE', path: '/v1/snapshots/{snapshot}' },

  findRecords: { method: 'POST', path: '/v1/lineage' },
  getRecord: { method: 'GET', path: '/v1/lineage/{record}' },
  updateRecord: { method: 'PATCH', path: '/v1/lineage/{record}' },
  ancestors: { method: 'GET', path: '/v1/lineage/{record}/ancestors' },
  descendants: { method: 'GET', path: '/v1/lineage/{record}/descendants' },
} as const satisfies Record<string, Route>;

export type OperationName = keyof typeof routes;

/** Request headers, which only a local client sends. */
export const headers = {
  /** The client's release. Another than the daemon's is refused. */
  version: 'vmfork-version',
  /** An id by which `cancel` finds the request. */
  request: 'vmfork-request',
  /** Which Firecracker to start VMs with, as URL-encoded JSON. */
  binary: 'vmfork-binary',
  /** The lineage is written before the reply, for a client that then reads the store itself. */
  sync: 'vmfork-sync',
} as const;

export function hasJsonBody({ method, takes }: Route): boolean {
  return method !== 'GET' && method !== 'DELETE' && takes === undefined;
}

export function parametersOf({ path }: Route): string[] {
  return Array.from(path.matchAll(/\{(\w+)\}/g), ([, name]) => name as string);
}
