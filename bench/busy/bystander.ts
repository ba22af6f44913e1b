import type { CaptureOptions, Host, Vm } from 'vmfork';
import type { Probe } from 'vmfork/testing';
import { probeOf } from '../guest.js';

export interface PauseRequest {
  /** Only a guest that writes can time its own stall. One that forks by copy has a drain inside its pause. */
  kind: 'idle' | 'writing' | 'copy';
}

export interface Pause {
  pauseMs: number;
  /** It also shows a wait that comes before the pause. */
  captureMs: number;
  stallMs?: number;
}

/** The VM whose pause is measured. Both processes restore it from one kept snapshot. */
export class Bystander {
  static readonly snapshotName = 'bystander';
  readonly #host: Host;
  readonly #vm: Vm;
  readonly #probe: Probe;
  #seed = 1;

  private constructor(host: Host, vm: Vm) {
    this.#host = host;
    this.#vm = vm;
    this.#probe = probeOf(vm);
  }

  static async restore(host: Host): Promise<Bystander> {
    await using fork = await host.restore(Bystander.snapshotName);
    return new Bystander(host, fork.take(fork.children[0] as Vm));
  }

  async pause({ kind }: PauseRequest): Promise<Pause> {
    if (kind === 'idle') return this.#checkpoint();
    if (kind === 'copy') {
      await this.#probe.fill({ mib: 4, seed: ++this.#seed });
      return this.#checkpoint({ strategy: 'copy' });
    }
    await this.#probe.startWriter({ length: 65536 });
    await this.#probe.stall();
    const pause = await this.#checkpoint();
    const stallMs = await this.#probe.stall();
    await this.#probe.stopWriter();
    return { ...pause, stallMs };
  }

  async #checkpoint(options?: CaptureOptions): Promise<Pause> {
    await using snapshot = await this.#vm.checkpoint(options);
    const { pauseMs, captureMs } = (await this.#host.lineage.get(snapshot.id)).timings;
    if (pauseMs === undefined || captureMs === undefined)
      throw new Error("The lineage lacks a capture's timings.");
    return { pauseMs, captureMs };
  }
}
