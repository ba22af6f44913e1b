import { realpath } from 'node:fs/promises';
import { attemptAll } from '../base/diagnostics.js';
import { type FlatError, flattenError, hasCode, reviveError } from '../base/errors.js';
import { isSimulator } from '../base/programs.js';
import { Scope } from '../base/scope.js';
import { findFirecracker } from '../firecracker/binary.js';
import { Host, type OriginDifference, type Vm } from '../index.js';
import { simulator } from '../testing/index.js';
import type { DaemonSettings } from './settings.js';

/** A command looks for Firecracker itself, since the daemon has another shell's PATH. */
export interface Binary {
  path: string | undefined;
  whyMissing?: FlatError;
  /** Whether the user named it. */
  isChosen: boolean;
}

/** A Host for each Firecracker binary in use. They share the store. */
export class Hosts {
  readonly list: Host[] = [];
  readonly #settings: DaemonSettings;
  readonly #onOpen: (host: Host) => void;
  readonly #opening = new Map<string, Promise<Host>>();
  readonly #scope = new Scope('daemon');
  #own: Binary | undefined;

  constructor(settings: DaemonSettings, onOpen: (host: Host) => void) {
    this.#settings = settings;
    this.#onOpen = onOpen;
  }

  /** The one that runs this VM, or has suspended it. */
  of(vm: Vm): Host | undefined {
    return this.list.find(({ vms }) => vms.get(vm.id) === vm);
  }

  async for(asked: Binary | undefined): Promise<Host> {
    const { path, whyMissing } = await this.#choose(asked);
    if (path === undefined) throw reviveError(whyMissing as FlatError);
    return this.#open(path);
  }

  /** What the simulator saved runs nowhere else, so `--simulator` need not be said again. */
  async forStored<Result>(
    asked: Binary | undefined,
    start: (host: Host) => Promise<Result>,
  ): Promise<Result> {
    const binary = await this.#choose(asked);
    try {
      return await start(await this.for(asked));
    } catch (error) {
      const { differences = [] } = error as { differences?: OriginDifference[] };
      const wasSimulated = differences.some(
        ({ what, saved }) => what === 'firecracker' && isSimulator(saved),
      );
      if (binary.isChosen || !(wasSimulated || binary.path === undefined)) throw error;
      return start(await this.#open(simulator)).catch((second) => {
        throw hasCode(second, 'INCOMPATIBLE') && !wasSimulated ? error : second;
      });
    }
  }

  async close(): Promise<void> {
    await this.#scope.close();
    await attemptAll(
      'closing a host',
      this.list.splice(0).map((host) => host.close()),
    );
  }

  /** A daemon that stays has a binary of its own, which only a user's choice overrides. */
  async #choose(asked: Binary | undefined): Promise<Binary> {
    const { firecracker, stays } = this.#settings;
    if (asked && (asked.isChosen || !stays)) return asked;
    const isChosen = firecracker !== undefined;
    try {
      this.#own ??= { path: (await findFirecracker(firecracker)).path, isChosen };
      return this.#own;
    } catch (error) {
      return { path: undefined, whyMissing: flattenError(error), isChosen };
    }
  }

  async #open(binary: string): Promise<Host> {
    const firecracker = await realpath(binary);
    const open = async (signal: AbortSignal): Promise<Host> => {
      const { dir, limits, pool, minFreeMiB } = this.#settings;
      const jailer = this.#settings.jailer && !isSimulator((await findFirecracker(firecracker)).description);
      const host = await Host.open({ dir, firecracker, jailer, limits, pool, minFreeMiB, signal });
      this.list.push(host);
      this.#onOpen(host);
      return host;
    };
    const opening =
      this.#opening.get(firecracker) ??
      this.#scope.run(undefined, open).catch((error) => {
        this.#opening.delete(firecracker);
        throw error;
      });
    this.#opening.set(firecracker, opening);
    return opening;
  }
}
