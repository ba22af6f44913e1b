/** A native object. Releasing it, or collecting it, lets go of the object. */
export interface Handle<Kind extends string = string> {
  readonly kind: Kind;
}

export type NativeTarget = { path: string } | { dir: string };

export interface NativeGuestOptions {
  /** 0 adapts. */
  fillPages: number;
  track: boolean;
  protectAhead: boolean;
  trail: Handle<'trail'> | undefined;
}

export interface NativeServerOptions extends NativeGuestOptions {
  serverId: number;
  /** -1 keeps ours. */
  uid: number;
  gid: number;
  handshakeTimeoutMs: number;
}

export interface NativeGuest {
  handle: Handle<'guest'>;
  pid: number;
  whyUntracked: string;
}

export interface NativeCounters {
  /** Faults on pages that were not there yet. */
  missingFaults: number;
  /** Faults on write-protected pages. */
  writeFaults: number;
  /** Copied into the guest, read-ahead and replay included. */
  filledBytes: number;
  /** Filled because an earlier sibling had needed them. */
  replayedBytes: number;
  /** Given back through a balloon. */
  discardedBytes: number;
  /** Set aside for a capture just before the guest changed them. */
  preservedBytes: number;
  /** In blocks that were written since the last capture. */
  dirtyBytes: number;
  /** The part of those that a freeze would still have to protect. */
  writableBytes: number;
  captures: number;
  histogram: { upToUs: number; count: number }[];
}

export interface NativeLayer {
  handle: Handle<'layer'>;
  id: string;
  fileBytes: number;
  storedBytes: number;
  visibleBytes: number;
}

export interface NativeView {
  buffer: ArrayBuffer;
  guest?: NativeGuest;
}

export interface NativeChild {
  handle: Handle<'child'>;
  pid: number;
  input: Handle<'pipe'>;
  output: Handle<'pipe'>;
  errors: Handle<'pipe'>;
}

type Image = Handle<'image'>;

/** The exports of native/binding. An unsettled promise keeps the process alive, except where noted. */
export interface Addon {
  setErrorFactory(make: (code: string, message: string, syscall: string, errno: number) => Error): void;
  holdProcess(change: 1 | -1): void;
  /** Frees the object on another thread. */
  release(handle: Handle): Promise<void>;
  drop(handle: Handle): void;

  openImage(paths: readonly string[], layersOnly: boolean): Promise<Image>;
  zeroImage(size: number): Image;
  shareImage(image: Image): Image;
  imageSize(image: Image): number;
  /** Gives the bytes that the drain wrote. */
  imageSettled(image: Image): Promise<number>;
  /** Drains run at normal priority until the result is dropped. */
  hurryDrains(): Handle<'haste'>;
  /** For tests: resolves when no drain runs, and none does until the cancellation. */
  holdDrains(until: Handle<'cancellation'>): Promise<void>;
  readImage(image: Image, offset: number, length: number): Promise<Buffer>;
  newCancellation(): Handle<'cancellation'>;
  cancel(cancellation: Handle<'cancellation'>): void;
  flattenImage(image: Image, path: string, cancellation: Handle<'cancellation'>): Promise<void>;
  flatCopy(image: Image, firstPage: number, pages: number): Promise<Handle<'file'>>;
  /** Ranges come as pairs of offset and length. */
  diffImages(a: Image, b: Image, cancellation: Handle<'cancellation'>): Promise<Float64Array>;
  overlayImage(below: Image, top: Image, everyPage: boolean, target: NativeTarget): Image;
  imageLayers(image: Image): NativeLayer[];
  compactImage(image: Image, layers: readonly Handle<'layer'>[], dir: string): Promise<void>;
  saveLayer(layer: Handle<'layer'>, path: string, durable: boolean): Promise<void>;
  findDamage(layer: Handle<'layer'>): Promise<Float64Array>;

  newTrail(): Handle<'trail'>;
  setGuestListener(listener: (serverId: number, arrival: NativeGuest | Error) => void): void;
  serve(image: Image, path: string, options: NativeServerOptions): Promise<Handle<'server'>>;
  closeServer(server: Handle<'server'>): Promise<void>;
  /** Does not keep the process alive. */
  guestClosed(guest: Handle<'guest'>): Promise<void>;
  closeGuest(guest: Handle<'guest'>): void;
  guestCounters(guest: Handle<'guest'>): NativeCounters;
  protectAhead(guest: Handle<'guest'>): Promise<void>;
  freeze(guest: Handle<'guest'>, target: NativeTarget): Promise<Image>;
  mapLazily(image: Image, firstPage: number, pages: number, options: NativeGuestOptions): NativeView;
  mapFile(file: Handle<'file'>, firstPage: number, pages: number): NativeView;
  detach(buffer: ArrayBuffer): void;
  /** Throws without userfaultfd. Gives whether it can write-protect. */
  probeUserfault(): boolean;

  spawn(command: readonly string[]): Promise<NativeChild>;
  /** Does not keep the process alive. */
  childExited(child: Handle<'child'>): Promise<{ code?: number; signal?: number }>;
  killChild(child: Handle<'child'>): void;
  /** Lets the threads that it has now go ahead of busy vCPUs. */
  makePrompt(child: Handle<'child'>): void;
  /** Dropping it gives every process its CPUs back. */
  raiseShield(parent: Handle<'child'>, isStrict: boolean): Handle<'shield'>;
  keepOut(shield: Handle<'shield'>, child: Handle<'child'>): void;
  /** Does not keep the process alive. */
  whenReadable(pipe: Handle<'pipe'>): Promise<void>;
  /** These two never wait, and give null once the other end has closed. */
  readPipe(pipe: Handle<'pipe'>): Buffer | null;
  writePipe(pipe: Handle<'pipe'>, bytes: Uint8Array): number | null;
  listenerPid(socketPath: string): number;
  /** Gives nothing if somebody else has the lock. */
  tryLock(path: string, shared: boolean): Promise<Handle<'lock'> | undefined>;
  /** Gives the bytes copied, or nothing for a reflink. */
  cloneFile(from: string, to: string): Promise<number | undefined>;
  hasExactExtents(dir: string): Promise<boolean>;
}
