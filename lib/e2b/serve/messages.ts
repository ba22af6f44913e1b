// Between `vmfork serve` and its gateway. Settings hold secrets, so they never go by argv or the environment.
import type { FlatError } from '../../base/errors.js';
import type { GatewaySettings } from '../settings.js';

/** The first comes with the listening socket, and each later one with a connection. */
export type ToGateway = { settings: GatewaySettings } | 'connection';

/** Sent once, when it has started or failed to. */
export interface FromGateway {
  error?: FlatError;
}
