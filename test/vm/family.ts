// A family of VMs and snapshots, each beside the plain array that it must equal, and what can be done to them.
import { readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { expect } from 'vitest';
import type { Fork, ForkOptions, Host, HostOptions, Snapshot, Vm } from 'vmfork';
import { arenaFileOffset, checksumOf, fillPattern, touchPattern } from 'vmfork/testing';
import { holdDrains } from '../memory/hold.js';
import { seeded } from '../store/states.js';
import { reap, reclaim, untilHeld, whyNoReclaim, whyNoSharing } from './kernel.js';
import { abortedAt, boot, mib, newDisk, page, probe, reopen, scratchDir } from './setup.js';

interface Member {
  vm: Vm;
  /** The arena, and then the disk. */
  bytes: Buffer;
  /** Rejects if the memory that it started from was lost with an ancestor. */
  drained?: Promise<void>;
}

interface Point {
  snapshot: Snapshot;
  bytes: Buffer;
}

const arenaMiB = 6;
const arenaPages = (arenaMiB * mib) / page;
const arenaBytes = arenaMiB * mib;
const diskBytes = 2 * mib;
const maxMembers = 6;
const maxPoints = 4;
const names = ['a', 'b', 'c'];

export class Family {
  host: Host;
  readonly random: (below: number) => number;
  members: Member[] = [];
  points: Point[] = [];
  readonly kept = new Map<string, Buffer>();
  readonly suspended = new Map<string, Buffer>();
  readonly #hostOptions: HostOptions;
  readonly #exportDir = join(scratchDir(), 'export');

  constructor(host: Host, seed: number, hostOptions: HostOptions) {
    this.host = host;
    this.#hostOptions = hostOptions;
    this.random = seeded(seed);
  }

  pick<Item>(items: readonly Item[]): Item {
    return items[this.random(items.length)];
  }

  /** Makes sure that there is a VM to work on, and not too many. */
  async balance(): Promise<void> {
    while (this.members.length > maxMembers) await this.kill();
    while (this.points.length > maxPoints) await this.release();
    if (this.members.length > 0) return;
    const drives = [{ path: newDisk(diskBytes), copy: this.random(2) === 0 }];
    const vm = await boot(this.host, { memoryMiB: arenaMiB + arenaFileOffset / mib, drives, balloon: true });
    this.members.push({ vm, bytes: Buffer.alloc(arenaBytes + diskBytes) });
  }

  /** Seeds repeat and include zeros, so pages are also rewritten with the bytes that they had. */
  async write(member = this.pick(this.members), range = this.#range()): Promise<void> {
    const [seed, stride] = [this.random(6), this.pick([1, 1, 2, 17])];
    await probe(member.vm).fill({ ...range, seed, stride });
    fillPattern(member.bytes.subarray(range.offset, range.offset + range.length), range.offset, seed, stride);
  }

  async writeDisk(member = this.pick(this.members)): Promise<void> {
    const offset = this.random(diskBytes / page) * page;
    const length = Math.min((1 + this.random(this.pick([2, 40, 400]))) * page, diskBytes - offset);
    const [seed, order] = [this.random(4), this.pick(['sequential', 'random'] as const)];
    await probe(member.vm).writeDisk({ offset, length, seed, order });
    fillPattern(member.bytes.subarray(arenaBytes + offset, arenaBytes + offset + length), offset, seed);
  }

  async scatter(member = this.pick(this.members)): Promise<void> {
    const plan = { write: this.random(4) > 0, order: 'random', pages: 40, seed: this.random(1000) } as const;
    await probe(member.vm).touch(plan);
    touchPattern(member.bytes.subarray(0, arenaBytes), 0, plan);
  }

  async discard(member = this.pick(this.members)): Promise<void> {
    const offset = this.random(arenaPages) * page;
    const length = Math.min((1 + this.random(this.pick([2, 40, 400]))) * page, arenaBytes - offset);
    await probe(member.vm).discard({ offset, length });
    member.bytes.fill(0, offset, offset + length);
  }

  async reclaim(member = this.pick(this.members)): Promise<void> {
    if (!whyNoReclaim && member.vm.stats().memory === 'shared') await reclaim(member.vm);
  }

  /** Only a part, so that other pages stay absent. */
  async read(member = this.pick(this.members), { offset, length } = this.#range()): Promise<void> {
    const expected = checksumOf(member.bytes.subarray(offset, offset + length), offset);
    expect(await probe(member.vm).checksum({ offset, length })).toBe(expected);
    expect(await probe(member.vm).checksumDisk()).toBe(checksumOf(member.bytes.subarray(arenaBytes), 0));
  }

  async fork(member = this.pick(this.members), options = this.#forkOptions()): Promise<Member> {
    return this.#adopt(await member.vm.fork(options), member.bytes);
  }

  async forkPaused(): Promise<void> {
    const member = this.pick(this.members);
    await member.vm.pause();
    await this.fork(member).finally(() => member.vm.resume());
  }

  async forkTwiceAtOnce(): Promise<void> {
    const member = this.pick(this.members);
    for (const result of await Promise.allSettled([this.fork(member), this.fork(member)])) {
      if (result.status === 'rejected') throw result.reason;
    }
  }

  /** Writes, reads and captures of anyone, while the drains go on one step at a time. */
  async overlap(): Promise<void> {
    const hold = await holdDrains();
    try {
      let latest = this.pick(this.members);
      await this.#rewrite(latest);
      for (let round = 0; round < 3; round++) {
        const child = await this.fork(latest, {});
        await Promise.all([this.write(latest), this.scatter(child)]);
        await Promise.all([this.writeDisk(latest), this.writeDisk(child)]);
        if (this.random(2) === 0) await this.checkpoint(latest);
        await this.scatter(latest);
        await this.reclaim(latest);
        await this.discard(latest);
        for (let steps = this.random(12); steps > 0; steps--) await hold.step();
        await this.read(child);
        latest = this.pick([latest, child]);
      }
    } finally {
      hold.release();
    }
  }

  /** Its drain is cancelled, so the parent has to take its blocks back. */
  async abandonCapture(): Promise<void> {
    const member = this.pick(this.members);
    await this.#rewrite(member);
    await (await member.vm.checkpoint()).close();
  }

  async abortFork(): Promise<void> {
    const [member, options] = [this.pick(this.members), this.#forkOptions()];
    const { value } = await abortedAt(this.random(250), (signal) => member.vm.fork({ ...options, signal }));
    if (value) await this.#adopt(value, member.bytes);
  }

  async checkpoint(member = this.pick(this.members)): Promise<void> {
    this.points.push({ snapshot: await member.vm.checkpoint(), bytes: Buffer.from(member.bytes) });
  }

  async release(): Promise<void> {
    for (const { snapshot, bytes } of this.points.splice(this.random(this.points.length || 1), 1)) {
      await this.#expectFile(snapshot, bytes);
      await snapshot.close();
    }
  }

  async keep(): Promise<void> {
    const [member, name] = [this.pick(this.members), this.pick(names)];
    await (await member.vm.snapshot({ name, replace: true })).close();
    this.kept.set(name, Buffer.from(member.bytes));
  }

  async delete(): Promise<void> {
    const name = this.pick(names);
    if (this.kept.delete(name)) await this.host.snapshots.delete(name);
  }

  async restore(): Promise<void> {
    const [from, bytes] = this.#source();
    const { count, memory } = this.#forkOptions();
    if (from) await this.#adopt(await this.host.restore(from, { count, memory }), bytes);
  }

  async rollback(): Promise<void> {
    const [member, [to, bytes]] = [this.pick(this.members), this.#source()];
    if (!to) return;
    await member.vm.rollback(to, { memory: this.#forkOptions().memory });
    Object.assign(member, { bytes: Buffer.from(bytes), drained: undefined });
  }

  async suspend(): Promise<void> {
    const member = this.pick(this.members);
    await member.vm.suspend();
    this.members = this.members.filter((other) => other !== member);
    this.suspended.set(member.vm.id, member.bytes);
  }

  async wake(): Promise<void> {
    for (const [id, bytes] of [...this.suspended].slice(0, 1)) {
      this.members.push({ vm: await this.host.wake(id), bytes });
      this.suspended.delete(id);
    }
  }

  async kill(): Promise<void> {
    const [member] = this.members.splice(this.random(this.members.length), 1);
    await this.read(member, { offset: 0, length: arenaBytes });
    await member.vm.kill();
  }

  /** A parent ends with nothing drained, and nothing is lost. */
  async crash(): Promise<void> {
    const victim = this.pick(this.members);
    await this.scatter(victim);
    const hold = await holdDrains();
    try {
      const child = await this.fork(victim, { count: this.pick([1, 2]) });
      await this.reclaim(victim);
      this.members = this.members.filter((member) => member !== victim);
      const { vm } = victim;
      const kill = async () => void process.kill(vm.pid as number, 'SIGKILL');
      const ending = this.pick([kill, () => vm.kill({ force: true }), () => probe(vm).reboot()])();
      await this.read(child);
      hold.release();
      await Promise.all([ending, vm.exited]);
    } finally {
      hold.release();
    }
  }

  /** What depended on the VM's memory is lost with a typed error, and all else is as it was. */
  async reap(): Promise<void> {
    const victim = this.pick(this.members);
    await this.#rewrite(victim);
    const hold = await holdDrains();
    const safe = new Set<Member>();
    try {
      await this.fork(victim, {});
      for (const member of this.members) {
        if ((await Promise.race([member.drained, setImmediate('draining')])) !== 'draining') safe.add(member);
      }
      this.members = this.members.filter((member) => member !== victim);
      process.kill(victim.vm.pid as number, 'SIGKILL');
      // A VM that was forked by copy is not held.
      if (victim.vm.stats().whyNotLive === undefined) await untilHeld(victim.vm).then(() => reap(victim.vm));
    } finally {
      hold.release();
    }
    await victim.vm.exited;
    for (const member of this.members) {
      // One that faults before its drain fails is killed first. Nobody needs that drain then, and it resolves.
      if (!(await isLost(member.drained)) && (safe.has(member) || !member.vm.run.isOver)) continue;
      expect(await member.vm.exited).toMatchObject({ reason: 'failed', error: { code: 'PARENT_LOST' } });
      this.members = this.members.filter((other) => other !== member);
    }
    for (const point of this.points) {
      if (!(await isLost(point.snapshot.drained))) continue;
      await point.snapshot.close();
      this.points = this.points.filter((other) => other !== point);
    }
  }

  async gc(): Promise<void> {
    await this.host.gc();
  }

  async reopen(): Promise<void> {
    while (this.points.length > 0) await this.release();
    for (const member of this.members.splice(0)) await this.read(member, { offset: 0, length: arenaBytes });
    this.host = await reopen(this.host, this.#hostOptions);
    expect((await this.host.snapshots.list()).map(({ name }) => name).sort()).toEqual(
      [...this.kept.keys()].sort(),
    );
    for (const [name, bytes] of this.kept) await this.#expectFile(name, bytes);
    await this.wake();
    await this.restore();
  }

  /** Checks and removes everything. */
  async end(): Promise<void> {
    await this.reopen();
    while (this.suspended.size > 0) await this.wake();
    while (this.members.length > 0) await this.kill();
    for (const name of this.kept.keys()) await this.host.snapshots.delete(name);
  }

  async #rewrite(member: Member): Promise<void> {
    const seed = 6 + this.random(1000);
    await probe(member.vm).fill({ offsetMiB: 2, seed });
    fillPattern(member.bytes.subarray(2 * mib, arenaBytes), 2 * mib, seed);
    await this.writeDisk(member);
  }

  async #adopt(fork: Fork, bytes: Buffer): Promise<Member> {
    const { drained } = fork;
    const born = fork.children.map((child) => ({ vm: fork.take(child), bytes: Buffer.from(bytes), drained }));
    this.members.push(...born);
    await fork.close();
    return born[0];
  }

  async #expectFile(snapshot: Snapshot | string, bytes: Buffer): Promise<void> {
    await this.host.snapshots.export(snapshot, this.#exportDir);
    const [memory, disk] = ['memory', 'drive-drive0'].map((name) =>
      readFileSync(join(this.#exportDir, name)),
    );
    const found = Buffer.concat([memory.subarray(arenaFileOffset), disk]);
    rmSync(this.#exportDir, { recursive: true });
    const firstWrongByte = found.equals(bytes) ? -1 : bytes.findIndex((byte, at) => byte !== found[at]);
    expect(firstWrongByte).toBe(-1);
  }

  #source(): [Snapshot | string, Buffer] | [] {
    const open = this.points.map(({ snapshot, bytes }): [Snapshot, Buffer] => [snapshot, bytes]);
    return this.pick([...open, ...this.kept, []]);
  }

  #forkOptions(): ForkOptions {
    return {
      count: this.pick([1, 1, 2]),
      strategy: this.pick(['auto', 'auto', 'auto', 'copy']),
      memory: this.pick(['auto', 'auto', whyNoSharing ? 'lazy' : 'shared', 'lazy', 'mapped']),
      fillBytes: this.pick([undefined, undefined, page, 2 * mib]),
      replay: this.random(4) > 0,
    };
  }

  /** It may start and end inside a page. */
  #range(): { offset: number; length: number } {
    const offset = this.random(arenaPages) * page + this.pick([0, 0, 8, 4088]);
    const length = (1 + this.random(this.pick([2, 40, 600]))) * page - this.pick([0, 0, 16]);
    return { offset, length: Math.min(length, arenaBytes - offset) };
  }
}

async function isLost(drained: Promise<void> | undefined): Promise<boolean> {
  try {
    await drained;
    return false;
  } catch (error) {
    expect(error.code).toBe('PARENT_LOST');
    return true;
  }
}
