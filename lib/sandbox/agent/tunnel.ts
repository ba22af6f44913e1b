import { Duplex } from 'node:stream';
import { bodiesOf, protocolError } from './protocol.js';
import type { Dependent, SendOptions, Session } from './session.js';
import type { RequestOptions } from './settings.js';

type Callback = (error?: Error | null) => void;

/** A TCP connection inside the guest. It is made of requests, so it outlasts a capture and can half-close. */
export class Tunnel extends Duplex implements Dependent {
  readonly #session: Session;
  readonly #handle: number;
  readonly #closing = new AbortController();
  readonly #patient: SendOptions = { requestTimeoutMs: 0, signal: this.#closing.signal };

  static async open(session: Session, port: number, options: RequestOptions): Promise<Duplex> {
    const handle = session.newNumber();
    try {
      await session.request('connect', { handle, port }, options);
    } catch (error) {
      void session.notify('close', { handle });
      throw error;
    }
    return new Tunnel(session, handle);
  }

  private constructor(session: Session, handle: number) {
    super({ allowHalfOpen: true });
    this.#session = session;
    this.#handle = handle;
    session.dependents.add(this);
  }

  fail(error: Error): void {
    this.destroy(error);
  }

  override _read(): void {
    this.#receive().catch((error: Error) => this.destroy(error));
  }

  override _writev(chunks: { chunk: Buffer }[], callback: Callback): void {
    this.#send(Buffer.concat(chunks.map(({ chunk }) => chunk))).then(() => callback(), callback);
  }

  override _final(callback: Callback): void {
    const fields = { handle: this.#handle, end: true };
    this.#session.request('write', fields, this.#patient).then(() => callback(), callback);
  }

  override _destroy(error: Error | null, callback: Callback): void {
    this.#closing.abort();
    this.#session.dependents.delete(this);
    void this.#session.notify('close', { handle: this.#handle });
    callback(error);
  }

  async #receive(): Promise<void> {
    const reply = await this.#session.request('read', { handle: this.#handle }, this.#patient);
    const isEnd = reply.flag('end');
    if (isEnd !== (reply.body.length === 0))
      throw protocolError('a connection gave neither bytes nor its end');
    this.push(isEnd ? null : reply.body);
  }

  async #send(bytes: Buffer): Promise<void> {
    for (const body of bodiesOf(bytes)) {
      await this.#session.request('write', { handle: this.#handle }, { ...this.#patient, body });
    }
  }
}
