import { createHash } from 'node:crypto';
import { report, reporting } from '../base/diagnostics.js';
import { hasCode, VmforkError } from '../base/errors.js';
import { linkSignals } from '../base/scope.js';
import { abortable, optional } from '../base/waiting.js';
import type { Vm } from '../index.js';
import { AgentClient } from './agent/client.js';
import { dialVsock } from './agent/dial.js';
import { listFreeMemory, listFreeSpace } from './agent/free-space.js';
import { Session } from './agent/session.js';
import { checkLimits } from './agent/settings.js';
import { hasLabel, type Label, readLabel, toLabels } from './label.js';
import { defaultSettings, type Overrides, type SandboxSettings } from './options.js';

/** What a guest needs before it is used: nothing, the time, or all that follows a fork. */
type Need = 'nothing' | 'time' | 'renewal';

const maxFreeSpaceMs = 5000;
/** A guest serves one client at a time. */
const clients = new WeakMap<Vm, VmClient>();

const refusals = {
  'rolled-back': 'was rolled back, which ended all that was open. Run it again, or use commands.connect.',
  suspended: 'is suspended. Wake it with Sandbox.wake, and use commands.connect for what was running.',
  exited: 'has ended; its `exited` says why. Create another sandbox.',
  expired: 'was killed at the end of its lifetime. Create another, with a longer lifetimeMs.',
  paused: 'is paused. Call resume() first.',
  foreign: "was rolled back to a snapshot that is not a sandbox's. Roll it back to one that is.",
} as const;

/**
 * An agent client that follows its VM through captures, pauses, rollbacks and suspensions. It looks at the VM
 * before each request, so it also keeps up with calls that are made on the Vm directly.
 */
export class VmClient extends AgentClient {
  readonly #vm: Vm;
  readonly #label: Label;
  #run: Vm['run'];
  #need: Need;
  /** What was tried and failed. Only `settle` tries it again, so that a failing hook can be repaired. */
  #unmet: Need = 'nothing';
  #caughtUp: Promise<void> = Promise.resolve();
  #settling = 0;
  #holdsForPause = false;
  #lifetime: NodeJS.Timeout | undefined;
  #expiresAt: Date | undefined;
  #hasExpired = false;
  #isFrozen = false;

  static of(vm: Vm): VmClient {
    const client = clients.get(vm) ?? new VmClient(vm);
    clients.set(vm, client);
    return client;
  }

  private constructor(vm: Vm) {
    const label = readLabel(vm.labels, vm.id);
    super({
      ...checkLimits(label.settings),
      dial: dialVsock(() => vm.vsockPath as string),
      positions: label.positions,
    });
    this.#vm = vm;
    this.#label = label;
    this.#run = vm.run;
    // Only a wake brings back a guest under the id that it had.
    this.#need = label.owner === vm.id ? 'time' : 'renewal';
    this.#restartLifetime(vm.inheritedDeadline);
    vm.observer = {
      storing: (run, signal) => this.#dropFreeSpace(run, signal),
      interrupting: (signal) => this.#beforeCapture(signal),
      interrupted: () => {
        this.resume();
        this.#thawIfRunning();
      },
      resumed: () => this.#thawIfRunning(),
      heritage: () => ({ deadline: this.#expiresAt?.getTime() }),
      leaving: (reason) => this.#onLeaving(reason),
    };
  }

  get settings(): SandboxSettings {
    return { ...defaultSettings, ...this.#label.settings };
  }

  /** Changes to it go into later snapshots. */
  get label(): Label {
    return this.#label;
  }

  get expiresAt(): Date | undefined {
    return this.#expiresAt;
  }

  /** @internal A new request fails at once if the guest cannot answer it. */
  override get session(): Session {
    this.#catchUp();
    const { state, labels } = this.#vm;
    if (state === 'running' && hasLabel(labels)) return super.session;
    const refusing = new Session(dialVsock('none'), this.limits, []);
    refusing.end(this.#stateError(state === 'running' ? 'foreign' : state));
    return refusing;
  }

  configure({ envs, settings }: Overrides): void {
    Object.assign(this.#label.envs, envs);
    Object.assign(this.#label.settings, settings);
    Object.assign(this.limits, checkLimits(this.#label.settings));
    if (Object.keys(envs).length > 0) this.#need = 'renewal';
    if (settings.lifetimeMs !== undefined) this.#restartLifetime();
  }

  /** Resolves when a running guest has had all that it needs. After a failure, the next call tries again. */
  async settle(signal: AbortSignal | undefined): Promise<void> {
    if (this.#vm.state === 'exited') throw this.#stateError('exited');
    if (!hasLabel(this.#vm.labels)) throw this.#stateError('foreign');
    if (this.#need === 'nothing') this.#need = this.#unmet;
    this.#catchUp();
    if (this.#vm.state !== 'running') return;
    this.#settling++;
    await abortable(this.#caughtUp, signal).finally(() => this.#settling--);
  }

  /** Open requests wait, with their time limits stopped, during `work` and any pause that it leaves. */
  async holding(work: () => Promise<void>): Promise<void> {
    this.interrupt();
    try {
      await work();
    } finally {
      if (this.#vm.state === 'paused' && !this.#holdsForPause) this.#holdsForPause = true;
      else this.resume();
    }
  }

  /** It only saves storage, so a guest that cannot answer in time is stored as it is. */
  async #dropFreeSpace({ disks, guest, tracker, spec }: Vm['run'], callerSignal: AbortSignal): Promise<void> {
    using linked = linkSignals(callerSignal, AbortSignal.timeout(maxFreeSpaceMs));
    const { signal } = linked;
    const ask = (what: string, work: () => Promise<void> | undefined): Promise<void> =>
      this.uninterrupted(async () => work()).catch((error) => {
        if (!callerSignal.aborted && !hasCode(error, 'UNSUPPORTED_VERSION'))
          report(`asking for a guest's free ${what}`, error);
      });
    const disk = disks.list.find(({ drive }) => drive.id === 'disk')?.writable;
    await ask('space', () => disk?.discard?.(() => listFreeSpace(this.session, signal), signal));
    // Without tracking, nothing would tell which of those pages the guest takes into use again.
    if (tracker.whyNotLive === undefined)
      await ask('memory', () =>
        guest?.leaveOut(() => listFreeMemory(this.session, signal, spec.memoryMiB * 2 ** 20)),
      );
  }

  /** A guest that cannot be frozen is still captured, since that may be the only way to save its work. */
  async #beforeCapture(signal: AbortSignal): Promise<void> {
    this.#followRun();
    if (this.#vm.state === 'running' && hasLabel(this.#vm.labels)) {
      await this.uninterrupted(() => this.freeze({ signal })).catch((error) => {
        if (!hasCode(error, 'UNSUPPORTED_VERSION', 'ABORTED', 'INVALID_STATE'))
          report("freezing a guest's processes", error);
      });
      this.#isFrozen = true;
    }
    this.#label.positions = this.interrupt();
    if (hasLabel(this.#vm.labels)) Object.assign(this.#vm.labels, structuredClone(toLabels(this.#label)));
  }

  #thawIfRunning(): void {
    if (!this.#isFrozen || this.#vm.state !== 'running') return;
    this.#isFrozen = false;
    this.thaw().catch((error) => {
      if (!hasCode(error, 'INVALID_STATE')) report("thawing a guest's processes", error);
    });
  }

  #onLeaving(reason: 'rolled-back' | 'suspended' | 'exited'): void {
    this.reset(this.#stateError(reason));
    this.#isFrozen = false;
    this.#releasePause();
    // A guest that goes back in time would otherwise draw the same random numbers again.
    if (reason === 'rolled-back') this.#need = 'renewal';
    else this.#stopLifetime();
  }

  #followRun(): void {
    const { run, labels, id } = this.#vm;
    if (run === this.#run || !hasLabel(labels)) return;
    const { positions, owner, image, servicePid, recipe } = readLabel(labels, id);
    Object.assign(this.#label, { image, servicePid, recipe });
    this.reset(this.#stateError('rolled-back'), positions);
    this.#run = run;
    if (this.#need !== 'renewal') this.#need = owner === id ? 'time' : 'renewal';
    if (!this.#lifetime) this.#restartLifetime();
  }

  /** The agent serves requests in order, so whatever is sent after this finds the guest up to date. */
  #catchUp(): void {
    this.#followRun();
    if (this.#vm.state !== 'running' || !hasLabel(this.#vm.labels)) return;
    this.#releasePause();
    const need = this.#need;
    if (need === 'nothing') return;
    this.#need = this.#unmet = 'nothing';
    const attempt = need === 'time' ? this.#wake() : this.#renew();
    this.#caughtUp = attempt;
    attempt.catch((error) => {
      if (this.#caughtUp === attempt) this.#unmet = need;
      // After a call that was made on the Vm directly, nobody awaits this.
      if (this.#settling === 0 && this.#vm.state === 'running') report('bringing a guest up to date', error);
    });
  }

  async #wake(): Promise<void> {
    await Promise.all([this.setTime(), this.thaw()]);
  }

  async #renew(): Promise<void> {
    const { id } = this.#vm;
    this.#label.owner = undefined;
    await this.afterFork({
      hostname: id,
      machineId: createHash('sha256').update(id).digest('hex').slice(0, 32),
      envs: this.#label.envs,
      hookTimeoutMs: this.settings.hookTimeoutMs,
    }).catch((error) => {
      // The commands that would repair the guest cannot start while it is frozen.
      optional(this.thaw());
      throw error;
    });
    this.#label.owner = id;
  }

  #releasePause(): void {
    if (!this.#holdsForPause) return;
    this.#holdsForPause = false;
    if (this.#need === 'nothing') this.#need = 'time';
    this.resume();
  }

  #stopLifetime(): void {
    clearTimeout(this.#lifetime);
    this.#lifetime = this.#expiresAt = undefined;
  }

  #restartLifetime(deadline?: number): void {
    this.#stopLifetime();
    const { lifetimeMs } = this.settings;
    if (lifetimeMs === 0 || this.#vm.state === 'suspended' || this.#vm.state === 'exited') return;
    this.#expiresAt = new Date(deadline ?? Date.now() + lifetimeMs);
    this.#hasExpired = false;
    this.#lifetime = setTimeout(
      () => {
        this.#hasExpired = true;
        this.#vm.expire().catch(reporting('ending a sandbox whose lifetime is over'));
      },
      Math.max(this.#expiresAt.getTime() - Date.now(), 0),
    ).unref();
  }

  #stateError(reason: keyof typeof refusals): VmforkError {
    const { id } = this.#vm;
    const cause = reason === 'exited' && this.#hasExpired ? 'expired' : reason;
    return new VmforkError('INVALID_STATE', `The sandbox ${id} ${refusals[cause]}`, {
      vm: id,
      reason: cause,
    });
  }
}
