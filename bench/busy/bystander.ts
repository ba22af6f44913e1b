import type { Host, Vm } from 'vmfork';
import type { Probe } from 'vmfork/testing';
import { probeOf } from '../guest.js';

export interface PauseRequest {
  /** Only a guest that writes can time its own stall. */
  writing: boolean;
}

export interface Pause {
  pauseMs: number;
  stallMs?: number;
}

/** The VM whose pause is measured. Both processes restore it from one kept snapshot. */
export class Bystander {
  static readonly snapshotName = 'bystander';
  readonly #host: Host;
  readonly #vm: Vm;
  readonly #probe: Probe;

  private constructor(host: Host, vm: Vm) {
    this.#host = host;
    this.#vm = vm;
    this.#probe = probeOf(vm);
  }

  static async restore(host: Host): Promise<Bystander> {
    await using fork = await host.restore(Bystander.snapshotName);
    return new Bystander(host, fork.take(fork.children[0] as Vm));
  }

  async pause({ writing }: PauseRequest): Promise<Pause> {
    if (!writing) return { pauseMs: await this.#checkpoint() };
    await this.#probe.startWriter({ length: 65536 });
    await this.#probe.stall();
    const pauseMs = await this.#checkpoint();
    const stallMs = await this.#probe.stall();
    await this.#probe.stopWriter();
    return { pauseMs, stallMs };
  }

  async #checkpoint(): Promise<number> {
    await using snapshot = await this.#vm.checkpoint();
    const { pauseMs } = (await this.#host.lineage.get(snapshot.id)).timings;
    if (pauseMs === undefined) throw new Error('The lineage has no pause for a checkpoint.');
    return pauseMs;
  }
}
