import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';

/** Runs a module, named from this folder, in another Node, which answers each message with one. */
export class SecondProcess<Request extends object, Reply> implements AsyncDisposable {
  readonly #child: ChildProcess;
  readonly #exited: Promise<unknown[]>;

  constructor(module: string, args: readonly string[] = []) {
    this.#child = fork(new URL(module, import.meta.url), args, { execArgv: ['--expose-gc'] });
    this.#exited = once(this.#child, 'exit');
  }

  get pid(): number {
    return this.#child.pid as number;
  }

  async ask(request: Request): Promise<Reply> {
    this.#child.send(request);
    const died = this.#exited.then(([code, signal]) => {
      throw new Error(`The benchmark's second process ended with ${signal ?? code}. See its output above.`);
    });
    const [reply] = await Promise.race([once(this.#child, 'message'), died]);
    return reply as Reply;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#child.connected) this.#child.disconnect();
    await this.#exited;
  }
}

/** The other end. A failure ends the process, as does the end of its parent. */
export function answer<Request, Reply>(work: (request: Request) => Promise<Reply>): void {
  process.on('message', async (request: Request) => process.send?.(await work(request)));
}
