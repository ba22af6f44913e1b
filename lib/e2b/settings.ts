import type { Limits } from './limits.js';

export interface GatewaySettings {
  /** The store. */
  dir: string;
  /** Whether its daemon is a host of a fleet, whose sandboxes and templates it then serves. */
  isFleet?: boolean;
  apiKey: string;
  /** For tokens and signed URLs. It stays the same across restarts. */
  secret: string;
  /** A sandbox's port is `PORT-ID.DOMAIN`. Default: `localhost` and the gateway's port. */
  domain?: string;
  /** PEM text. */
  tls?: { cert: string; key: string };
  /** The only files of the host that a template can start from: absolute paths, by the name that `fromImage` gives. */
  images?: Record<string, string>;
  /** As for pino. Default: info. */
  logLevel?: string;
  limits?: Partial<Limits>;
}
