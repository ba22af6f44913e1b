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
  budget?: Handle<'budget'>;
}

export interface NativeServerOptions extends NativeGuestOptions {
  serverId: number;
  /** -1 keeps ours. */
  uid: number;
  gid: number;
  handshakeTimeoutMs: number;
  sharer: Handle<'child'> | undefined;
  siblings: number;
}

export interface NativeGuest {
  handle: Handle<'guest'>;
  pid: number;
  whyUntracked: string;
  isShared: boolean;
  whyNotShared: string;
  whyUnguarded: string;
}

export interface NativeCounters {
  /** Faults on pages that were not there yet. */
  missingFaults: number;
  /** Faults on write-protected pages. */
  writeFaults: number;
  /** Copied into the guest, read-ahead and replay included. */
  filledBytes: number;
  /** Mapped from the pages that it shares with its relatives, and so not copied. */
  sharedBytes: number;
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

/** The file from which relatives map their unchanged pages. */
export interface SharedPages {
  id: number;
  bytes: number;
}

export interface NativeLayerFile {
  handle: Handle<'layer'>;
  id: string;
  fileBytes: number;
  storedBytes: number;
  slots: number;
}

/** With only an id, it says that the layer has been freed. */
export type FetchListener = (id: number, fetch?: Handle<'fetch'>, first?: number, count?: number) => void;

export interface NativeLayer extends NativeLayerFile {
  visibleBytes: number;
  neededBytes: number;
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
  /** The disk server's socket. */
  channel?: Handle<'pipe'>;
}

export interface NativeReply {
  status: number;
  body: string;
}

/** native/firecracker/pause.hpp explains the fields. */
export interface NativePausePlan {
  pause: string;
  snapshot: string;
  resume: string;
  refusalWords: readonly string[];
  timeoutMs: number;
  snapshotTimeoutMs: number;
  staysPaused: boolean;
  disks: readonly { from: string; to: string }[];
  seals: readonly { flags: Handle<'file'>; offset: number }[];
  freeze: { guest: Handle<'guest'>; dir: string; waitsForDrain: boolean } | undefined;
}

export interface NativePauseResult {
  refusal?: NativeReply & { request: 'pause' | 'snapshot' | 'resume' };
  image?: Handle<'image'>;
  /** Why that image would not outlive the guest, or empty. */
  whyNotHeld: string;
  /** A reflink has no `copiedBytes`. */
  disks: { copiedBytes?: number; ms: number }[];
  prepareMs: number;
  pauseMs: number;
}

export interface BudgetUsage {
  setAsideBytes: number;
  peakSetAsideBytes: number;
  /** Writes that found no room, and waited for their block to be drained instead. */
  delayedWrites: number;
}

type Image = Handle<'image'>;
type Api = Handle<'api'>;
type Cancellation = Handle<'cancellation'>;

/** The exports of native/binding. An unsettled promise keeps the process alive, except where noted. */
export interface Addon {
  setErrorHandlers(
    make: (code: string, message: string, syscall: string, errno: number) => Error,
    report: (during: string, error: Error) => void,
  ): void;
  holdProcess(change: 1 | -1): void;
  /** Frees the objects on another thread. */
  release(...handles: Handle[]): Promise<void>;
  /** Gives the C heap's free pages back to the kernel. */
  trimHeap(): Promise<void>;
  drop(handle: Handle): void;

  openImage(paths: readonly string[], layersOnly: boolean): Promise<Image>;
  zeroImage(size: number): Image;
  imageSize(image: Image): number;
  /** Gives the bytes that the drain wrote. */
  imageSettled(image: Image): Promise<number>;
  /** It does not keep the image. */
  drainOf(image: Image): Handle<'drain'>;
  /** The drain, and those beneath it, go first until the result is dropped. */
  hurryDrain(drain: Handle<'drain'>): Handle<'haste'>;
  /** For tests: resolves when no drain runs, and none does until the result is dropped. */
  holdDrains(): Promise<Handle<'hold'>>;
  /** For tests: lets each held drain take one step. */
  stepDrains(): Promise<void>;
  readImage(image: Image, offset: number, length: number): Promise<Buffer>;
  newCancellation(): Cancellation;
  cancel(cancellation: Cancellation): void;
  flattenImage(image: Image, path: string, cancellation: Cancellation): Promise<void>;
  flatCopy(image: Image, firstPage: number, pages: number): Promise<Handle<'file'>>;
  /** Rejects if any of the pages is damaged. */
  checkImage(image: Image, firstPage: number, pages: number, cancellation: Cancellation): Promise<void>;
  /** Ranges come as pairs of offset and length. */
  diffImages(a: Image, b: Image, cancellation: Cancellation): Promise<Float64Array>;
  overlayImage(below: Image, top: Image, everyPage: boolean, target: NativeTarget): Image;
  imageLayers(image: Image): NativeLayer[];
  /** Gives the indices of the layers that a merge should replace. */
  worthMerging(layers: readonly Pick<NativeLayer, 'storedBytes' | 'neededBytes'>[]): number[];
  compactImage(image: Image, layers: readonly Handle<'layer'>[], dir: string): Promise<void>;
  saveLayer(layer: Handle<'layer'>, path: string, durable: boolean): Promise<void>;
  findDamage(layer: Handle<'layer'>): Promise<Float64Array>;

  openLayer(path: string, isWritable: boolean): Promise<NativeLayerFile>;
  /** Gives a new layer, which nobody else uses yet, an id of 16 bytes in place of its random one. */
  renameLayer(layer: Handle<'layer'>, id: Uint8Array): Promise<NativeLayerFile>;
  cloneLayer(layer: Handle<'layer'>): Handle<'layer'>;
  imageOfLayers(size: number, layers: readonly Handle<'layer'>[]): Promise<Image>;
  /** Nothing is checked. */
  readLayerFile(layer: Handle<'layer'>, offset: number, length: number): Promise<Buffer>;
  readLayerSlots(layer: Handle<'layer'>, slots: Uint32Array): Promise<Buffer>;
  setFetchListener(listener: FetchListener): void;
  /** The same file, of which only those slots are read that have their byte set in `presence`. */
  partialLayer(layer: Handle<'layer'>, presence: Handle<'file'>, id: number): Handle<'layer'>;
  finishFetch(fetch: Handle<'fetch'>, failure: string | undefined): Promise<void>;
  fetchSlots(layer: Handle<'layer'>, first: number, count: number): Promise<void>;
  /** Nothing for a layer that is whole. */
  presenceOf(layer: Handle<'layer'>): Handle<'file'> | undefined;
  /** Checks the pages, and writes them to a layer that was opened for that. */
  fillSlots(layer: Handle<'layer'>, slots: Uint32Array, pages: Uint8Array): Promise<void>;
  markPresent(presence: Handle<'file'>, slots: Uint32Array): Promise<void>;

  openFile(path: string, isWritable: boolean): Promise<Handle<'file'>>;
  /** An image with the file's bytes, in which those that differ from `below` form one new layer. */
  overlayFile(below: Image, file: Handle<'file'>, dir: string): Promise<Image>;
  stackLayer(below: Image, layer: Handle<'file'>): Promise<Image>;
  /** Merges the unnamed layers that are worth it. */
  tidyImage(image: Image, dir: string): Promise<void>;
  checksumFile(path: string, cancellation: Cancellation): Promise<number>;
  /** These two never wait. They give false if the socket is full, and nothing if it is empty. */
  sendMessage(socket: Handle<'pipe'>, text: string, files: readonly Handle<'file' | 'layer'>[]): boolean;
  /** The text is empty once the other end has closed. */
  receiveMessage(socket: Handle<'pipe'>): { text: string; file?: Handle<'file'> } | undefined;
  /** Shows a file of one process's mount namespace in another's. */
  bindAcross(owner: number, source: string, receiver: number, target: string): Promise<void>;

  newTrail(): Handle<'trail'>;
  newBudget(bytes: number): Handle<'budget'>;
  budgetUsage(budget: Handle<'budget'>): BudgetUsage;
  /** Whether it has used over half of its share of the budget. */
  isGuestPressed(guest: Handle<'guest'>): boolean;
  setGuestListener(listener: (serverId: number, arrival: NativeGuest | Error) => void): void;
  serve(image: Image, path: string, options: NativeServerOptions): Handle<'server'>;
  closeServer(server: Handle<'server'>): Promise<void>;
  /** Does not keep the process alive. */
  guestClosed(guest: Handle<'guest'>): Promise<void>;
  closeGuest(guest: Handle<'guest'>): void;
  /** Lets its process end without waiting for its drains. */
  abandonCaptures(guest: Handle<'guest'>): void;
  sharedPagesOf(guest: Handle<'guest'>): SharedPages | undefined;
  /** Whether a guest maps shared pages of this image, or of one that it came from. */
  isImageShared(image: Image): boolean;
  /** Kills the guest. Gives whether its memory could be read afterwards. */
  tryEnding(guest: Handle<'guest'>): Promise<boolean>;
  tryKernelSharing(): Promise<void>;
  guestCounters(guest: Handle<'guest'>): NativeCounters;
  protectAhead(guest: Handle<'guest'>): Promise<void>;
  startListing(guest: Handle<'guest'>): Promise<void>;
  markFree(guest: Handle<'guest'>, pages: readonly { first: number; count: number }[]): Promise<void>;
  freeze(guest: Handle<'guest'>, target: NativeTarget): Promise<Image>;
  mapLazily(image: Image, firstPage: number, pages: number, options: NativeGuestOptions): NativeView;
  mapFile(file: Handle<'file'>, firstPage: number, pages: number): NativeView;
  detach(buffer: ArrayBuffer): void;
  /** Throws without userfaultfd. Gives whether it can write-protect. */
  probeUserfault(): boolean;

  connectApi(socketPath: string): Api;
  /** The pid that listens, or 0 if it cannot be seen from here. */
  apiPeer(api: Api): number;
  /** Does not keep the process alive. */
  apiClosed(api: Api): Promise<void>;
  shutDownApi(api: Api): void;
  /** One at a time, with `pause`. `undo` is sent behind requests that were not answered in time. */
  exchange(api: Api, requests: readonly string[], timeoutMs: number, undo: string): Promise<NativeReply[]>;
  pause(api: Api, plan: NativePausePlan, cancellation: Cancellation): Promise<NativePauseResult>;

  spawn(command: readonly string[]): Promise<NativeChild>;
  /** Does not keep the process alive. */
  childExited(child: Handle<'child'>): Promise<{ code?: number; signal?: number }>;
  signalChild(child: Handle<'child'>, signal: number): void;
  /** Dropping it gives every process its CPUs back. */
  raiseShield(parent: Handle<'child'>, isStrict: boolean): Handle<'shield'>;
  keepOut(shield: Handle<'shield'>, child: Handle<'child'>): void;
  /** Does not keep the process alive. */
  whenReadable(pipe: Handle<'pipe'>): Promise<void>;
  /** These two never wait, and give null once the other end has closed. */
  readPipe(pipe: Handle<'pipe'>): Buffer | null;
  writePipe(pipe: Handle<'pipe'>, bytes: Uint8Array): number | null;
  /** Gives nothing if somebody else has the lock. */
  tryLock(path: string, shared: boolean): Promise<Handle<'lock'> | undefined>;
  /** Gives the bytes copied, or nothing for a reflink. */
  cloneFile(from: string, to: string, cancellation: Cancellation): Promise<number | undefined>;
  hasExactExtents(dir: string): Promise<boolean>;
}
