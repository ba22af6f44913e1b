import { closedError } from './errors.js';

interface Resource<Value> {
  readonly what: string;
  readonly value: Value;
  readonly free: (value: Value) => unknown;
  references: number;
}

/**
 * One owner's share of a resource, which is freed with the last. Every handle in vmfork works this way: whoever
 * makes or clones one closes it, and a callee that keeps an argument clones it.
 */
export class Reference<Value> implements AsyncDisposable {
  readonly #resource: Resource<Value>;
  #closed: Promise<void> | undefined;

  private constructor(resource: Resource<Value>) {
    this.#resource = resource;
    resource.references++;
  }

  /** `what` is its name in CLOSED errors. `free` is called in the same tick as the last close. */
  static to<Value>(what: string, value: Value, free: (value: Value) => unknown): Reference<Value> {
    return new Reference({ what, value, free, references: 0 });
  }

  get isClosed(): boolean {
    return this.#closed !== undefined;
  }

  get value(): Value {
    if (this.#closed) throw closedError(this.#resource.what);
    return this.#resource.value;
  }

  /** Gives nothing once the resource is freed. It works on a closed reference too, which a cache can keep. */
  tryClone(): Reference<Value> | undefined {
    return this.#resource.references > 0 ? new Reference(this.#resource) : undefined;
  }

  clone(): Reference<Value> {
    if (this.#closed) throw closedError(this.#resource.what);
    return new Reference(this.#resource);
  }

  close(): Promise<void> {
    this.#closed ??= this.#leave();
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #leave(): Promise<void> {
    if (--this.#resource.references === 0) await this.#resource.free(this.#resource.value);
  }
}
