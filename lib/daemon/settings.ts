export interface DaemonSettings {
  /** The store. */
  dir: string;
  /** For requests that name no binary. Default: as for `Host.open`. */
  firecracker?: string;
  /** The guest kernel for builds that name none. */
  kernel?: string;
  /** Both are as for `Host.open`. The simulator has no jail. */
  jailer?: boolean;
  limits?: boolean;
  minFreeMiB?: number;
  pool?: number;
  /** By default it leaves two seconds after its last VM and client. */
  stays?: boolean;
}
