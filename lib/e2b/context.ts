import type { FastifyBaseLogger } from 'fastify';
import type { DaemonClient } from '../daemon/client.js';
import type { GatewaySettings } from './settings.js';

/** What routes get. */
export interface Context {
  daemon: DaemonClient;
  settings: GatewaySettings;
  log: FastifyBaseLogger;
}

/** Thrown from a route, it is answered as E2B's `{code, message}`. So are the daemon's and zod's errors. */
export class ApiError extends Error {
  override readonly name: string = 'ApiError';
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

declare module 'fastify' {
  interface FastifyContextConfig {
    /** For a route that checks a secret of its own: `{ config: { needsNoKey: true } }`. */
    needsNoKey?: boolean;
  }
}
