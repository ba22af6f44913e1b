import { closedError, rethrow } from '../base/errors.js';
import { ignore, tracked } from '../base/waiting.js';
import { FirecrackerProcess } from './process.js';
import { type Grounds, type ProcessSpec, Quarters } from './quarters.js';

interface Stock {
  spec: ProcessSpec;
  idle: FirecrackerProcess[];
}

/** Refilling waits until the children of a fork have had the CPUs to themselves for this long. */
const refillDelayMs = 150;
const maxStocks = 4;

/** Firecracker processes that are started ahead of need, for the kinds of VM that were used last. */
export class ProcessPool {
  readonly #grounds: Grounds;
  readonly #size: number;
  /** The most recently used comes last. */
  readonly #stocks = new Map<string, Stock>();
  readonly #busy = new Set<Promise<unknown>>();
  #timer: NodeJS.Timeout | undefined;
  #refilling = false;
  #closed = false;

  constructor(grounds: Grounds, size: number) {
    this.#grounds = grounds;
    this.#size = size;
  }

  get idleCount(): number {
    return [...this.#stocks.values()].reduce((count, { idle }) => count + idle.length, 0);
  }

  async take(spec: ProcessSpec): Promise<FirecrackerProcess> {
    const idle = this.#stocks.get(this.#keyOf(spec))?.idle;
    let process = idle?.shift();
    while (process?.hasExited) process = idle?.shift();
    if (this.#timer) this.#timer.refresh();
    process ??= await this.#start(spec);
    try {
      process.quarters.expose(spec.outside);
      return process;
    } catch (error) {
      await process.kill();
      return rethrow(error);
    }
  }

  /** Keeps processes ready for VMs like this one from now on. */
  expect(spec: ProcessSpec): void {
    if (this.#closed || this.#size === 0) return;
    this.#stockFor(spec);
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      this.#refill();
    }, refillDelayMs).unref();
  }

  /** Resolves when that many are ready. Any above the pool's size are not replaced once taken. */
  async warm(spec: ProcessSpec, count: number): Promise<void> {
    const stock = this.#stockFor(spec);
    await Promise.allSettled(this.#busy);
    while (stock.idle.length < count && this.#stocks.get(this.#keyOf(spec)) === stock) await this.#add(stock);
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#timer);
    for (const key of this.#stocks.keys()) this.#drop(key);
    while (this.#busy.size > 0) await Promise.allSettled(this.#busy);
  }

  /** Only a jail is tied to its outside files from the start. */
  #keyOf({ network, limits, outside }: ProcessSpec): string {
    return JSON.stringify([network, limits, this.#grounds.jailer && outside]);
  }

  #stockFor(spec: ProcessSpec): Stock {
    const key = this.#keyOf(spec);
    const stock = this.#stocks.get(key) ?? { spec, idle: [] };
    this.#stocks.delete(key);
    this.#stocks.set(key, stock);
    for (const old of [...this.#stocks.keys()].slice(0, -maxStocks)) this.#drop(old);
    return stock;
  }

  #drop(key: string): void {
    for (const process of this.#stocks.get(key)?.idle.splice(0) ?? []) tracked(this.#busy, process.kill());
    this.#stocks.delete(key);
  }

  async #refill(): Promise<void> {
    if (this.#refilling) return;
    this.#refilling = true;
    // A new timer means that a fork is under way. A failure is for the next `take` to report.
    for (let stock = this.#shortStock(); stock && !this.#timer; stock = this.#shortStock()) {
      if (!(await this.#add(stock).then(() => true, ignore))) break;
    }
    this.#refilling = false;
  }

  #shortStock(): Stock | undefined {
    return [...this.#stocks.values()].findLast(({ idle }) => idle.length < this.#size);
  }

  #add(stock: Stock): Promise<void> {
    const adding = this.#start(stock.spec).then((process) => {
      if ([...this.#stocks.values()].includes(stock)) stock.idle.push(process);
      else tracked(this.#busy, process.kill());
    });
    return tracked(this.#busy, adding);
  }

  async #start(spec: ProcessSpec): Promise<FirecrackerProcess> {
    if (this.#closed) throw closedError('host');
    const quarters = await Quarters.prepare(this.#grounds, spec).catch(rethrow);
    return FirecrackerProcess.start(quarters, this.#grounds.binary.version);
  }
}
