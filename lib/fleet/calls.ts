// What hosts ask of each other beside the daemon's API, and what the command asks of its own host.
import type { ArgsOf, DaemonClient, ResultOf } from '../daemon/client.js';
import type { Call } from '../daemon/operations/call.js';
import type { ApiServer } from '../daemon/server.js';
import type { Terms, TermsChange } from '../daemon/terms.js';
import type { WaitOptions } from '../index.js';
import type { HostRow } from './tables/hosts.js';

type Restore = ArgsOf<'restore'>;

export type Child = NonNullable<Restore['children']>[number] & { id: string };

/** What the children of one start share. */
export interface Launch {
  options: Pick<Restore, 'memory' | 'lifetimeMs' | 'memoryMiB' | 'vcpus' | 'envs' | 'network' | 'limits'>;
  inherited: Terms;
  change: TermsChange;
}

/** A snapshot, and the snapshots in the bucket from which a VM that starts on it may load. */
export interface Source {
  id: string;
  memoryMiB: number;
  origin: string;
  needs: string[];
}

export interface DrainReport {
  /** They run on other hosts now. */
  moved: string[];
  /** They are in the bucket. No host had room, so each wakes on its next request. */
  paused: string[];
  /** They are still on this host. */
  failed: { id: string; message: string }[];
}

export interface PeerCalls {
  start(args: { source: Source; children: Child[]; launch: Launch }): ResultOf<'restore'>;
  /** Gives no VM unless it was paused. */
  claim(args: ArgsOf<'wake'>): { vm?: ResultOf<'restore'>['vms'][number] };
  owns(args: { id: string }): { owns: boolean };
  /** For how long it has reached the database without a break. */
  status(args: object): { steadyMs: number };
  drain(args: { cancel?: boolean }): DrainReport;
}

export interface AdminCalls {
  hosts(args: { all?: boolean }): HostRow[];
  drain(args: { host?: string; cancel?: boolean }): DrainReport;
  publish(args: {
    snapshot: string;
    name?: string;
    replace?: boolean;
    rehearse?: boolean;
  }): ResultOf<'getSnapshot'>;
}

export interface BuildJob {
  id: string;
  template: string;
  build: string;
}

/** Where gateways keep templates and queue builds. The fleet reads neither a record nor a file. */
export interface ShelfCalls {
  counts(args: object): { templates: number; queuedBuilds: number };
  /** The one with this id or name, or all, newest first. */
  templates(args: { word?: string }): { record: object; revision: number }[];
  /** Gives the one that has the name, which may be another. */
  addTemplate(args: { id: string; name: string; record: object }): { record: object };
  saveTemplate(args: { id: string; revision: number; record: object }): { saved: boolean };
  removeTemplate(args: { id: string }): object;
  putPart(args: { blob: string; index: number; base64: string }): object;
  getPart(args: { blob: string; index: number }): { base64?: string };
  /** A blob lasts while a file names it. */
  putFile(args: { template: string; path: string; value: unknown; blob?: string }): object;
  getFile(args: { template: string; path: string; touch: boolean }): {
    file?: { value: unknown; blob: string | null; ageMs: number };
  };
  removeFiles(args: { template: string; prefix: string; olderThanMs: number }): object;
  queueBuild(args: Omit<BuildJob, 'id'>): object;
  /** It goes back into the queue unless it is accepted soon. */
  takeBuild(args: object): { job?: BuildJob };
  acceptBuild(args: { job: string }): object;
}

export type ArgsIn<Calls, Name extends keyof Calls> = Calls[Name] extends (args: infer Args) => unknown
  ? Args & object
  : never;
export type ResultIn<Calls, Name extends keyof Calls> = Calls[Name] extends (args: never) => infer Result
  ? Result
  : never;
export type Handlers<Calls> = {
  [Name in keyof Calls]: (call: Call, args: ArgsIn<Calls, Name>) => Promise<ResultIn<Calls, Name>>;
};

export function addCalls<Calls>(server: ApiServer, handlers: Handlers<Calls>): void {
  for (const name of Object.keys(handlers) as (keyof Calls & string)[])
    server.addCall(`/fleet/${name}`, (call, body) => handlers[name](call, body as never));
}

type Asker<Calls> = <Name extends keyof Calls & string>(
  client: DaemonClient,
  name: Name,
  args: ArgsIn<Calls, Name>,
  options?: WaitOptions,
) => Promise<ResultIn<Calls, Name>>;

function askerOf<Calls>(): Asker<Calls> {
  return (client, name, args, options = {}) => client.post(`/fleet/${name}`, args, options) as Promise<never>;
}

export const askPeer = askerOf<PeerCalls>();
export const askAdmin = askerOf<AdminCalls>();
export const askShelf = askerOf<ShelfCalls>();
