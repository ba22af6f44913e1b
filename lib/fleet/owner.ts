import { attemptAll, report, reporting } from '../base/diagnostics.js';
import { VmforkError } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { Turns } from '../base/turns.js';
import { abortable } from '../base/waiting.js';
import type { ArgsOf, ResultOf } from '../daemon/client.js';
import type { HeldVm } from '../daemon/inventory.js';
import type { Call } from '../daemon/operations/call.js';
import { starts } from '../daemon/operations/starts.js';
import { daemonPaths } from '../daemon/paths.js';
import { changed, TermsBook, type TermsChange } from '../daemon/terms.js';
import type { VmManager } from '../daemon/vm-manager.js';
import type { Host, Vm } from '../index.js';
import type { Bucket } from './bucket.js';
import type { Child, Launch } from './calls.js';
import type { Membership } from './membership.js';
import { type Database, isUnavailable } from './tables/database.js';
import * as rows from './tables/sandboxes.js';

type Started = ResultOf<'restore'>;

/** A sandbox whose row names this host. */
export interface Held {
  readonly row: rows.SandboxRow;
  readonly vm: Vm;
  /** It is being saved or killed, so requests wait. */
  isLeaving?: boolean;
  /** Once its VM has gone: the write that says so, which is repeated until the database has it. */
  departure?: () => Promise<boolean>;
}

export interface OwnerParts {
  db: Database;
  manager: VmManager;
  host: Host;
  membership: Membership;
  bucket: Bucket;
}

const expiryRetryMs = 10_000;

/**
 * The sandboxes that run here, kept in step with their rows. A VM starts only after its claim has committed,
 * and its row is released only after the VM has gone. The daemon is told no terms, so it wakes nothing by itself.
 */
export class Owner {
  readonly #parts: OwnerParts;
  readonly #held = new Map<string, Held>();
  readonly #awaited = new Map<string, Map<string, Vm>>();
  readonly #turns = new Turns();
  readonly #deadlines: TermsBook;
  readonly #scope = new Scope('host');
  /** Writes about what has happened already, oldest first, which wait for the database. */
  readonly #backlog: (() => Promise<unknown>)[] = [];
  #isFenced = false;

  constructor(parts: OwnerParts) {
    this.#parts = parts;
    parts.host.on('start', (vm) => this.#awaited.get(vm.id)?.set(vm.id, vm));
    this.#deadlines = new TermsBook(daemonPaths(parts.host.dir).terms, (id) =>
      this.#scope.background(`ending ${id} at its deadline`, this.#expire(id)),
    );
  }

  get isFenced(): boolean {
    return this.#isFenced;
  }

  /** Also those that are arriving or leaving. */
  ids(): string[] {
    return [...new Set([...this.#held.keys(), ...this.#turns.keys()])];
  }

  has(id: string): boolean {
    return this.#held.has(id);
  }

  /** Waits for one that is arriving or leaving. */
  async find(id: string, signal: AbortSignal): Promise<Held> {
    const held = this.#held.get(id);
    if (!held || held.isLeaving) await abortable(this.#turns.after(id), signal);
    return this.#check(id);
  }

  describe({ row, vm }: Held): HeldVm {
    return { ...this.#parts.manager.describe(vm), ...row.facts, name: row.name, host: row.host as string };
  }

  /** Claims the children, and has `launch` start them under their ids: all of them, or none. */
  start(
    children: readonly Child[],
    common: Omit<rows.Common, 'facts'>,
    { inherited, change }: Launch,
    launch: (children: Omit<Child, 'name'>[]) => Promise<Started>,
  ): Promise<Started> {
    const { db, membership } = this.#parts;
    const ids = children.map(({ id }) => id);
    return this.#turns.run(ids, async () => {
      membership.checkDatabase();
      const host = membership.id;
      const claimed = await rows.claimNew(db, host, children, {
        ...common,
        facts: changed(inherited, change),
      });
      const [started, vms] = await this.#launch(claimed, () =>
        launch(children.map(({ name: _name, ...rest }) => rest)),
      );
      const [{ vcpus, sandbox, simulated }] = started.vms as [HeldVm];
      const source = common.source ?? (started.snapshot as string);
      const facts = { ...changed(inherited, change), vcpus, sandbox, simulated };
      const held = claimed.map((row) =>
        this.#hold({ ...row, state: 'running', source, facts }, vms.get(row.id) as Vm),
      );
      await this.record(() => rows.markStarted(db, host, ids, { source, facts }));
      return { ...started, vms: held.map((each) => this.describe(each)) };
    });
  }

  /** Gives nothing unless it was paused. */
  claim(call: Call, { vm: id, memory, lifetimeMs, ...change }: ArgsOf<'wake'>): Promise<HeldVm | undefined> {
    const { db, membership } = this.#parts;
    return this.#turns.run([id], async () => {
      membership.checkDatabase();
      // Its release may have committed without this host hearing of it.
      await this.#depart(this.#held.get(id));
      const row = await rows.claimPaused(db, membership.id, id);
      if (!row) return undefined;
      const args = { from: row.saved as string, children: [{ id } as Child], memory, lifetimeMs };
      const [, vms] = await this.#launch([row], async () => {
        changed(row.facts, change);
        // A client that gives up must not end a guest that has begun to run.
        return this.#scope.run(undefined, (signal) => starts.restore({ ...call, signal }, args));
      });
      const facts = { ...changed(row.facts, change), interrupted: undefined };
      const held = this.#hold({ ...row, facts }, vms.get(id) as Vm);
      await this.record(() => rows.setFacts(db, row, held.row.facts, held.row.needs));
      return this.describe(held);
    });
  }

  /** `needs` are added to those that it has. */
  change(id: string, change: TermsChange, needs: readonly string[] = []): Promise<Held> {
    const { db, membership } = this.#parts;
    return this.#turns.run([id], async () => {
      const held = this.#check(id);
      membership.checkDatabase();
      const next = {
        facts: changed(held.row.facts, change),
        needs: [...new Set([...held.row.needs, ...needs])],
      };
      if (!(await rows.setFacts(db, held.row, next.facts, next.needs))) throw notOwner(id);
      Object.assign(held.row, next);
      this.#deadlines.set(id, next.facts);
      return held;
    });
  }

  /** Resolves once any host can wake it. `interrupted` keeps its deadline, and has its next request wake it. */
  pause(id: string, interrupted?: true): Promise<void> {
    return this.#turns.run([id], () => this.#pause(this.#check(id), interrupted));
  }

  /** It needs no database. */
  async kill(id: string, force?: boolean): Promise<void> {
    // That frees a turn which hangs.
    if (force && !this.#held.get(id)?.isLeaving) await this.#held.get(id)?.vm.kill({ force });
    await this.#turns.run([id], async () => {
      const held = this.#held.get(id);
      if (!held || held.departure) throw notOwner(id);
      await this.#parts.manager.kill(id, {});
      await this.#recordExit(held);
    });
  }

  /** For a write that must be repeatable. If the database is away, it is made later. */
  async record(write: () => Promise<unknown>): Promise<void> {
    try {
      this.#parts.membership.checkDatabase();
      await write();
    } catch (error) {
      if (isUnavailable(error)) this.#backlog.push(write);
      else report('writing to the database', error);
    }
  }

  /** Pauses the guests or lets them go on, and kills those of a life in which the host was declared dead. */
  fence(isFenced: boolean): void {
    const { manager, membership } = this.#parts;
    const wasFenced = this.#isFenced;
    this.#isFenced = isFenced;
    for (const [id, { row, vm }] of this.#held) {
      if (row.host !== membership.id) {
        this.#forget(id);
        this.#scope.background(`killing ${id}, which was declared lost`, manager.kill(id, { force: true }));
      } else if (isFenced && vm.state === 'running') {
        this.#scope.background(`pausing ${id}`, manager.driverOf(vm).pause());
      } else if (!isFenced && wasFenced && (vm.state === 'running' || vm.state === 'paused')) {
        // A pause may still be waiting for its turn.
        this.#scope.background(`resuming ${id}`, manager.driverOf(vm).resume());
      }
    }
  }

  /** Makes the writes that failed, and undoes the claims that committed without this host hearing of it. */
  async reconcile(): Promise<void> {
    const { db, membership } = this.#parts;
    for (const write of this.#backlog.splice(0)) await this.record(write);
    for (const [id, held] of this.#held) {
      if (this.#turns.has(id)) continue;
      if (held.departure) await this.#turns.run([id], () => this.#depart(held));
      // The command can suspend a VM behind the fleet's back.
      else if (held.vm.state === 'suspended') this.#scope.background(`pausing ${id}`, this.pause(id));
    }
    for (const owned of await rows.ownedBy(db, membership.id)) {
      if (this.#held.has(owned.id) || this.#turns.has(owned.id)) continue;
      await this.#turns.run([owned.id], () => rows.unclaim(db, owned));
    }
  }

  /** The VMs that are left become the daemon's own. */
  async close(): Promise<void> {
    this.#deadlines.stopTimers();
    this.#held.clear();
    await this.#scope.close();
  }

  #check(id: string): Held {
    const held = this.#held.get(id);
    if (!held || held.departure || held.row.host !== this.#parts.membership.id) throw notOwner(id);
    if (this.#isFenced) throw cutOff();
    return held;
  }

  #hold(row: rows.SandboxRow, vm: Vm): Held {
    const held: Held = { row, vm };
    this.#held.set(row.id, held);
    this.#deadlines.set(row.id, row.facts);
    vm.exited
      .then(() => this.#turns.run([row.id], () => this.#recordExit(held)))
      .catch(reporting('ending a VM'));
    return held;
  }

  #forget(id: string): void {
    this.#held.delete(id);
    this.#deadlines.forget(id);
  }

  /** Also gives the VMs, which the host no longer lists if they have ended at once. */
  async #launch(
    claimed: rows.SandboxRow[],
    start: () => Promise<Started>,
  ): Promise<[Started, Map<string, Vm>]> {
    const vms = new Map<string, Vm>();
    for (const { id } of claimed) this.#awaited.set(id, vms);
    try {
      return [await start(), vms];
    } catch (error) {
      await attemptAll(
        'undoing a claim',
        claimed.map((row) => rows.unclaim(this.#parts.db, row)),
      );
      throw error;
    } finally {
      for (const { id } of claimed) this.#awaited.delete(id);
    }
  }

  async #pause(held: Held, interrupted: true | undefined): Promise<void> {
    const { db, manager, host, membership, bucket } = this.#parts;
    const { row } = held;
    membership.checkDatabase();
    held.isLeaving = true;
    try {
      await manager.suspend(row.id, {});
      const saved = await this.#scope.run(undefined, async (signal) => {
        await using snapshot = await host.vms.snapshotOf(row.id, { signal });
        await bucket.upload(snapshot, row.run, signal);
        return snapshot.id;
      });
      await manager.kill(row.id, { force: true });
      const facts = interrupted ? { ...row.facts, interrupted } : { ...row.facts, expiresAt: undefined };
      held.departure = () => rows.release(db, row, saved, facts);
    } catch (error) {
      const isStillMine = this.#held.get(row.id) === held && row.host === membership.id;
      if (isStillMine)
        await manager.wake(row.id, {}).catch(reporting(`waking ${row.id}, which was not paused`));
      throw error;
    } finally {
      held.isLeaving = false;
    }
    if (!(await this.#depart(held))) throw notOwner(row.id);
  }

  async #recordExit(held: Held): Promise<void> {
    if (held.departure || this.#held.get(held.row.id) !== held) return;
    const { reason, error } = await held.vm.exited;
    held.departure = () => rows.end(this.#parts.db, held.row, reason, error?.message);
    await this.#depart(held).catch((failure) => isUnavailable(failure) || Promise.reject(failure));
  }

  /** Gives whether the row was still this host's. */
  async #depart(held: Held | undefined): Promise<boolean> {
    if (!held?.departure) return false;
    held.isLeaving = true;
    this.#deadlines.forget(held.row.id);
    this.#parts.membership.checkDatabase();
    const wasMine = await held.departure();
    if (this.#held.get(held.row.id) === held) this.#forget(held.row.id);
    return wasMine;
  }

  #expire(id: string): Promise<void> {
    return this.#turns.run([id], async () => {
      const held = this.#held.get(id);
      if (!held || held.departure || !this.#deadlines.isDue(id)) return;
      if (held.row.facts.onExpiry !== 'suspend') return held.vm.expire();
      await this.#pause(held, undefined).catch((error) => {
        if (!held.departure) this.#deadlines.set(id, changed({}, { expiresInMs: expiryRetryMs }));
        throw error;
      });
    });
  }
}

export function notOwner(id: string): VmforkError {
  const message = `${id} is moving between hosts, or has just ended. Try again.`;
  return new VmforkError('CLOSED', message, { vm: id, unstarted: true });
}

export function cutOff(): VmforkError {
  const message = 'This host is cut off from the fleet, and has paused its sandboxes. Try again, on another.';
  return new VmforkError('CLOSED', message, { unstarted: true });
}
