import type { Duplex } from 'node:stream';
import { checkChoice, checkInteger, checkOptions, outOfRange, wrongType } from '../base/arguments.js';
import type { WaitOptions } from '../base/waiting.js';
import { Channel, type Command } from './channel.js';
import {
  type ArenaRange,
  type ByteRange,
  checkBytes,
  checkRange,
  checkSeed,
  checkStride,
  checkTouchPlan,
  pageBytes,
  rangeKeys,
  type TouchPlan,
  touchKeys,
} from './ranges.js';
import { stepBytes } from './script.js';
import { formatChecksum } from './twins.js';

/** A VM that runs the probe guest. A `Vm` is one. */
export interface ProbeTarget {
  readonly console: Duplex;
  readonly exited?: PromiseLike<unknown>;
}

export interface ProbeOptions {
  /** How long the guest may take over each call. The default is 60 seconds. */
  timeoutMs?: number;
}

export interface RangeOptions extends ArenaRange, WaitOptions {}

export interface FillOptions extends RangeOptions {
  /** Chooses the data. 0 writes zeros. */
  seed: number;
  /** Write only every n-th page. */
  stride?: number;
}

export interface TouchOptions extends TouchPlan, WaitOptions {}

export interface DiskOptions extends RangeOptions {
  /** Which drive, from 0 to 3: the root drive first, then the others in their order. The default is 0. */
  disk?: number;
  /** The order of the pages, which changes no result. The default is `sequential`. */
  order?: 'sequential' | 'random';
}

export interface WriteDiskOptions extends DiskOptions {
  /** Chooses the data. 0 writes zeros. */
  seed: number;
}

export interface WriterOptions extends RangeOptions {
  /** Also rewrite the first 64 KiB of this drive, in step with memory. */
  disk?: number;
}

/** The range holds the script. */
export interface ReplayOptions extends RangeOptions {
  /** The drive for its requests. The default is 0. */
  disk?: number;
}

export interface ReplayResult {
  ms: number;
  /** Of the first 32-bit word of each page of the arena, as each touch found it, modulo 2 ** 32. */
  sum: number;
}

export interface ProbeInfo {
  arenaBytes: number;
  vcpus: number;
}

export interface TouchResult {
  ms: number;
  pages: number;
}

export interface WriterReport {
  consistent: boolean;
  writes: number;
}

const anyCount = Number.MAX_SAFE_INTEGER;
const anyWord = 2 ** 32 - 1;
const maxReadBytes = 256;
const rangeOptionKeys = [...rangeKeys, 'signal'] as const;
const diskOptionKeys = [...rangeOptionKeys, 'disk', 'order'] as const;

/** Gives commands to the probe guest over its console, one at a time. */
export class Probe {
  readonly #channel: Channel;

  constructor(vm: ProbeTarget, options: ProbeOptions = {}) {
    if (typeof vm?.console?.write !== 'function' || typeof vm.console.resume !== 'function') {
      throw wrongType('vm', 'an object whose console is a Duplex', vm);
    }
    const { timeoutMs = 60_000 } = checkOptions('options', options, ['timeoutMs']);
    this.#channel = new Channel(vm.console, vm.exited, checkInteger('timeoutMs', timeoutMs, 1, 2 ** 31 - 1));
  }

  async ping(options: WaitOptions = {}): Promise<void> {
    await this.#call(options, [], { name: 'ping', letter: 'p' });
  }

  async info(options: WaitOptions = {}): Promise<ProbeInfo> {
    const [arenaBytes = 0, vcpus = 0] = await this.#call(options, [], {
      name: 'info',
      letter: 'i',
      limits: [anyCount, 32],
    });
    return { arenaBytes, vcpus };
  }

  /** Writes incompressible data that depends on the seed and the position. Gives the guest's milliseconds. */
  async fill(options: FillOptions): Promise<number> {
    const { seed, stride, signal } = checkOptions('options', options, [...rangeOptionKeys, 'seed', 'stride']);
    const numbers = [...encodeRange(checkRange(options, 8)), checkSeed(seed), checkStride(stride) - 1];
    const [microseconds = 0] = await this.#channel.call({
      name: 'fill',
      letter: 'f',
      numbers,
      limits: [anyCount],
      signal,
    });
    return microseconds / 1000;
  }

  /** Gives 16 hex digits that depend on every byte and its position. */
  async checksum(options: RangeOptions = {}): Promise<string> {
    return formatChecksum(
      await this.#callOnRange(options, 8, { name: 'checksum', letter: 'c', limits: [anyWord, anyWord] }),
    );
  }

  /** Reads up to 256 bytes, at any alignment. */
  async read(offset: number, length: number, options: WaitOptions = {}): Promise<Buffer> {
    const skipped = checkBytes('offset', offset, 1) % 4;
    const count = Math.ceil((skipped + checkInteger('length', length, 1, maxReadBytes)) / 4);
    const numbers = encodeRange({ offset: offset - skipped, length: count * 4 });
    const limits = new Array<number>(count).fill(anyWord);
    const words = await this.#call(options, numbers, { name: 'read', letter: 'r', limits });
    return Buffer.from(Uint32Array.from(words).buffer, skipped, length);
  }

  /** Makes one access to each page, and times them in the guest. */
  async touch(options: TouchOptions = {}): Promise<TouchResult> {
    const { signal } = checkOptions('options', options, [...touchKeys, 'signal']);
    const plan = checkTouchPlan(options);
    const numbers = [
      ...encodeRange(plan),
      Number(plan.write),
      plan.stride - 1,
      encodeOptional(plan.shuffleSeed),
      encodeOptional(plan.pages),
    ];
    const limits = [anyCount, plan.pages ?? anyWord];
    const [microseconds = 0, pages = 0] = await this.#channel.call({
      name: 'touch',
      letter: 't',
      numbers,
      limits,
      signal,
    });
    return { ms: microseconds / 1000, pages };
  }

  /** Runs a script from `encodeScript`. Its disk requests move their bytes through the arena's first MiB. */
  async replay(options: ReplayOptions): Promise<ReplayResult> {
    const { disk = 0, signal } = checkOptions('options', options, [...rangeOptionKeys, 'disk']);
    const [microseconds = 0, sum = 0] = await this.#channel.call({
      name: 'replay',
      letter: 'y',
      numbers: [...encodeRange(checkRange(options, stepBytes)), checkDisk(disk)],
      limits: [anyCount, anyWord],
      signal,
    });
    return { ms: microseconds / 1000, sum };
  }

  /** Has every vCPU rewrite its slice of the range without rest, in a pattern that `verifyWriter` checks. */
  async startWriter(options: WriterOptions = {}): Promise<void> {
    const { disk, signal } = checkOptions('options', options, [...rangeOptionKeys, 'disk']);
    const range = checkRange(options, pageBytes);
    if (range.length === 0) throw outOfRange('The range', 'at least one page', options);
    const numbers = [...encodeRange(range), disk === undefined ? 0 : checkDisk(disk) + 1];
    await this.#channel.call({ name: 'startWriter', letter: 'w', numbers, signal });
  }

  /** Gives the number of page writes since `startWriter`. */
  async stopWriter(options: WaitOptions = {}): Promise<number> {
    const [writes = 0] = await this.#call(options, [], {
      name: 'stopWriter',
      letter: 's',
      limits: [anyCount],
    });
    return writes;
  }

  /** Checks that the writer's range, and its disk if it has one, hold exactly the writes that it has counted. */
  async verifyWriter(options: WaitOptions = {}): Promise<WriterReport> {
    const [verdict, writes = 0] = await this.#call(options, [], {
      name: 'verifyWriter',
      letter: 'v',
      limits: [1, anyCount],
    });
    return { consistent: verdict === 1, writes };
  }

  /** Gives the longest wait between two page writes of one vCPU since the last call, in milliseconds. */
  async stall(options: WaitOptions = {}): Promise<number> {
    const [microseconds = 0] = await this.#call(options, [], {
      name: 'stall',
      letter: 'g',
      limits: [anyCount],
    });
    return microseconds / 1000;
  }

  /** Gives pages back to the host through the balloon device. They then read as zeros. */
  async discard(options: RangeOptions = {}): Promise<void> {
    await this.#callOnRange(options, pageBytes, { name: 'discard', letter: 'd' });
  }

  /** Writes to a range of a disk what `fill` writes to the same range of the arena. */
  async writeDisk(options: WriteDiskOptions): Promise<void> {
    const { seed, signal } = checkOptions('options', options, [...diskOptionKeys, 'seed']);
    const numbers = encodeDiskRange(options, checkSeed(seed));
    await this.#channel.call({ name: 'writeDisk', letter: 'W', numbers, signal });
  }

  /** Gives what `checksum` would if the same range of the arena held the disk's bytes. */
  async checksumDisk(options: DiskOptions = {}): Promise<string> {
    const { signal } = checkOptions('options', options, diskOptionKeys);
    const numbers = encodeDiskRange(options);
    const limits = [anyWord, anyWord];
    return formatChecksum(
      await this.#channel.call({ name: 'checksumDisk', letter: 'C', numbers, limits, signal }),
    );
  }

  /** Has the device, not a vCPU, copy a range of a disk over the same range of the arena. */
  async readDisk(options: DiskOptions = {}): Promise<void> {
    const { signal } = checkOptions('options', options, diskOptionKeys);
    await this.#channel.call({ name: 'readDisk', letter: 'R', numbers: encodeDiskRange(options), signal });
  }

  /** Writes the arena's first MiB over each whole MiB of the range, which is the quick way to fill a disk. */
  async tileDisk(options: Omit<DiskOptions, 'order'> = {}): Promise<void> {
    const { signal } = checkOptions('options', options, [...rangeOptionKeys, 'disk']);
    await this.#channel.call({ name: 'tileDisk', letter: 'T', numbers: encodeDiskRange(options), signal });
  }

  /** Resets the machine, which ends its process. Resolves when the VM or its console has ended. */
  async reboot(options: WaitOptions = {}): Promise<void> {
    await this.#call(options, [], { name: 'reboot', letter: 'q', endsVm: true });
  }

  /** Prints that many dots on the console. */
  async flood(bytes: number, options: WaitOptions = {}): Promise<void> {
    await this.#call(options, [checkBytes('bytes', bytes, 1)], { name: 'flood', letter: 'o' });
  }

  #call(options: WaitOptions, numbers: number[], command: Omit<Command, 'signal'>): Promise<number[]> {
    const { signal } = checkOptions('options', options, ['signal']);
    return this.#channel.call({ ...command, numbers, signal });
  }

  #callOnRange(
    options: RangeOptions,
    alignment: number,
    command: Omit<Command, 'signal'>,
  ): Promise<number[]> {
    const { signal } = checkOptions('options', options, rangeOptionKeys);
    return this.#channel.call({ ...command, numbers: encodeRange(checkRange(options, alignment)), signal });
  }
}

function encodeRange({ offset = 0, length }: ByteRange): number[] {
  return [offset, encodeOptional(length)];
}

function encodeDiskRange({ disk = 0, order = 'sequential', ...range }: DiskOptions, seed = 0): number[] {
  const isRandom = checkChoice('order', order, ['sequential', 'random']) === 'random';
  return [...encodeRange(checkRange(range, pageBytes)), checkDisk(disk), seed, Number(isRandom)];
}

function checkDisk(disk: unknown): number {
  return checkInteger('disk', disk, 0, 3);
}

/** Zero costs no bytes on the wire, so it stands for "not given". */
function encodeOptional(value: number | undefined): number {
  return value === undefined ? 0 : value + 1;
}
