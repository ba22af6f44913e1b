export interface FleetSettings {
  /** A PostgreSQL URL. It may hold a password, so it is never logged. */
  database: string;
  /** For people. It need not be unique. */
  name: string;
  /** Where this host listens for the others, and so an address of this machine that they can reach. */
  address: string;
  /** 0 takes any that is free. */
  port: number;
  /** The most that the memory sizes of its sandboxes may add up to. Default: four times the machine's memory. */
  capacityMiB?: number;
  /** The same on every host. */
  leaseMs: number;
}

export interface FleetLog {
  info(fields: object, message: string): void;
  warn(fields: object, message: string): void;
}
