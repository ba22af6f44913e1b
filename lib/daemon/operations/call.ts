import type { Duplex } from 'node:stream';
import type { OperationName, routes } from '../api/routes.js';
import type { ArgsOf, ResultOf } from '../api/schemas.js';
import type { Binary } from '../hosts.js';
import type { VmManager } from '../vm-manager.js';

/** The daemon's side of one request. */
export interface Call {
  readonly manager: VmManager;
  /** Aborted when the client cancels or goes, or the daemon leaves. */
  readonly signal: AbortSignal;
  readonly binary: Binary | undefined;
  readonly openRequests: number;
  /** The body of an operation that takes bytes. */
  input(): AsyncIterable<Buffer>;
}

/** A reply that is sent piece by piece. Once it has begun, a failure can no longer set its status. */
export interface Outlet<Piece> {
  readonly unsentBytes: number;
  begin(): void;
  /** Resolves when the client has room for more. */
  send(piece: Piece): Promise<void>;
}

type Gives<Name extends OperationName> = (typeof routes)[Name] extends { gives: infer Kind } ? Kind : 'json';

type Operation<Name extends OperationName> = {
  json: (call: Call, args: ArgsOf<Name>) => Promise<ResultOf<Name>>;
  events: (call: Call, args: ArgsOf<Name>, outlet: Outlet<ResultOf<Name>>) => Promise<void>;
  bytes: (call: Call, args: ArgsOf<Name>, outlet: Outlet<Uint8Array>) => Promise<void>;
  tunnel: (call: Call, args: ArgsOf<Name>) => Promise<Duplex>;
}[Gives<Name> & ('json' | 'events' | 'bytes' | 'tunnel')];

export type Operations<Names extends OperationName> = { [Name in Names]: Operation<Name> };
