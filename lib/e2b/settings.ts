export interface GatewaySettings {
  /** The store. */
  dir: string;
  apiKey: string;
  /** For tokens and signed URLs. It stays the same across restarts. */
  secret: string;
  /** A sandbox's port is `PORT-ID.DOMAIN`. Default: `localhost` and the gateway's port. */
  domain?: string;
  /** PEM text. */
  tls?: { cert: string; key: string };
  /** As for pino. Default: info. */
  logLevel?: string;
}
