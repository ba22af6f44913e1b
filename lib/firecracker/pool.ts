import { rethrow } from '../base/errors.js';
import { Scope } from '../base/scope.js';
import { Semaphore } from '../base/waiting.js';
import { FirecrackerProcess } from './process.js';
import type { ProcessSpec, SpawnContext } from './process-env.js';

export interface PoolStats {
  /** Processes that stand ready. */
  idle: number;
  /** Starts that found one, and starts that had to wait for a new one. */
  hits: number;
  misses: number;
}

interface Stock {
  spec: ProcessSpec;
  idle: FirecrackerProcess[];
}

/** Refilling waits until the children of a fork have had the CPUs to themselves for this long. */
const refillDelayMs = 50;
const maxStocks = 4;

/** Firecracker processes that are started ahead of need, for the kinds of VM that were used last. */
export class ProcessPool {
  readonly #context: SpawnContext;
  readonly #size: number;
  readonly #hasRoom: () => boolean;
  /** The most recently used comes last. */
  readonly #stocks = new Map<string, Stock>();
  readonly #scope = new Scope('host');
  /** Processes are added one at a time, which leaves CPUs for the VMs. */
  readonly #adding = new Semaphore(1);
  #timer: NodeJS.Timeout | undefined;
  #hits = 0;
  #misses = 0;

  /** The pool refills only while `hasRoom`, so that it never takes the memory that a VM needs. */
  constructor(context: SpawnContext, size: number, hasRoom: () => boolean) {
    this.#context = context;
    this.#size = size;
    this.#hasRoom = hasRoom;
  }

  stats(): PoolStats {
    const idle = [...this.#stocks.values()].flatMap((stock) => stock.idle).filter((each) => !each.hasExited);
    return { idle: idle.length, hits: this.#hits, misses: this.#misses };
  }

  async take(spec: ProcessSpec, signal: AbortSignal): Promise<FirecrackerProcess> {
    this.#scope.throwIfClosed();
    const stock = this.#stocks.get(this.#keyOf(spec));
    const ready = stock && this.#takeUsable(stock);
    if (ready) this.#hits++;
    else this.#misses++;
    const process = ready ?? (await FirecrackerProcess.start(this.#context, spec, signal).catch(rethrow));
    try {
      process.env.assign(spec.outside);
      return process;
    } catch (error) {
      await process.kill();
      return rethrow(error);
    }
  }

  /** Keeps processes ready for VMs like this one from now on. */
  expect(spec: ProcessSpec): void {
    if (this.#scope.isClosed || this.#size === 0) return;
    this.#stockFor(spec);
    this.#timer ??= setTimeout(() => {
      this.#scope.background('refilling the pool', this.#refill());
    }, refillDelayMs).unref();
  }

  /** Resolves when that many are ready. Any above the pool's size are not replaced once taken. */
  async warm(spec: ProcessSpec, count: number, signal: AbortSignal): Promise<void> {
    const stock = this.#stockFor(spec);
    stock.idle = stock.idle.filter((process) => this.#keepIfUsable(process));
    while (await this.#add(() => this.#isKept(stock) && stock.idle.length < count && stock, signal));
  }

  close(): Promise<void> {
    clearTimeout(this.#timer);
    for (const key of this.#stocks.keys()) this.#drop(key);
    return this.#scope.close();
  }

  /** Only a jail is tied to its outside files from the start. */
  #keyOf({ network, limits, outside }: ProcessSpec): string {
    return JSON.stringify([network, limits, this.#context.jailer && outside]);
  }

  #stockFor(spec: ProcessSpec): Stock {
    const key = this.#keyOf(spec);
    const stock = this.#stocks.get(key) ?? { spec, idle: [] };
    this.#stocks.delete(key);
    this.#stocks.set(key, stock);
    for (const old of [...this.#stocks.keys()].slice(0, -maxStocks)) this.#drop(old);
    return stock;
  }

  #isKept(stock: Stock): boolean {
    return [...this.#stocks.values()].includes(stock);
  }

  #takeUsable({ idle }: Stock): FirecrackerProcess | undefined {
    let process = idle.shift();
    while (process && !this.#keepIfUsable(process)) process = idle.shift();
    return process;
  }

  #keepIfUsable(process: FirecrackerProcess): boolean {
    const isUsable = !process.hasExited && !process.env.isStale;
    if (!isUsable) this.#discard(process);
    return isUsable;
  }

  #drop(key: string): void {
    for (const process of this.#stocks.get(key)?.idle.splice(0) ?? []) this.#discard(process);
    this.#stocks.delete(key);
  }

  #discard(process: FirecrackerProcess): void {
    this.#scope.background('ending an idle process', process.kill());
  }

  /** After a failure, the next `expect` tries again. */
  async #refill(): Promise<void> {
    const short = (): Stock | undefined =>
      [...this.#stocks.values()].findLast(({ idle }) => idle.length < this.#size);
    try {
      while (await this.#add(() => this.#hasRoom() && short()));
    } catch (error) {
      if (!this.#scope.isClosed) throw error;
    } finally {
      this.#timer = undefined;
    }
  }

  /** Adds a process to the stock that `choose` gives when its turn has come. Gives whether there was one. */
  #add(choose: () => Stock | false | undefined, signal?: AbortSignal): Promise<boolean> {
    return this.#scope.run(signal, (stop) =>
      this.#adding.run(async () => {
        const stock = choose();
        if (!stock) return false;
        const process = await FirecrackerProcess.start(this.#context, stock.spec, stop);
        if (this.#isKept(stock)) stock.idle.push(process);
        else this.#discard(process);
        return true;
      }, stop),
    );
  }
}
