import { mkdir, readdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { z } from 'zod';
import { reporting } from '../base/diagnostics.js';
import { rethrow, unless } from '../base/errors.js';
import { Semaphore } from '../base/waiting.js';
import type { ArgsOf } from './api/schemas.js';
import { heldVm } from './api/values.js';

const stored = heldVm
  .pick({
    expiresAt: true,
    onExpiry: true,
    wakesOnRequest: true,
    wakesForMs: true,
    interrupted: true,
    annotations: true,
    // The store does not tell these of a suspended VM.
    vcpus: true,
    sandbox: true,
  })
  .partial();

export type Terms = z.infer<typeof stored>;
export type TermsChange = Omit<ArgsOf<'updateVm'>, 'vm' | 'network'>;

const maxAnnotationBytes = 2 ** 18;
const maxTimerMs = 2 ** 31 - 1;

/** Throws if the result would be too large, so it also serves to check a change beforehand. */
export function changed(
  terms: Terms,
  { expiresInMs, onExpiry, wakesOnRequest, wakesForMs, annotations }: TermsChange,
): Terms {
  const next = {
    ...terms,
    onExpiry: onExpiry ?? terms.onExpiry,
    wakesOnRequest: wakesOnRequest ?? terms.wakesOnRequest,
    wakesForMs: wakesForMs ?? terms.wakesForMs,
    annotations: annotations ? { ...terms.annotations, ...annotations } : terms.annotations,
  };
  if (expiresInMs !== undefined)
    next.expiresAt = expiresInMs === null ? undefined : new Date(Date.now() + expiresInMs).toISOString();
  if (annotations && Buffer.byteLength(JSON.stringify(next.annotations)) > maxAnnotationBytes) {
    throw new RangeError(
      `A VM's annotations may take ${maxAnnotationBytes} bytes. Keep larger data in the guest.`,
    );
  }
  return next;
}

/** Each VM's deadline and notes. A running VM ends with the daemon, so only a suspended one needs its file. */
export class TermsBook {
  readonly #dir: string;
  readonly #onExpiry: (id: string) => void;
  readonly #terms = new Map<string, Terms>();
  readonly #timers = new Map<string, NodeJS.Timeout>();
  readonly #writing = new Semaphore(1);
  readonly #saved = new Set<string>();
  #isStopped = false;

  constructor(dir: string, onExpiry: (id: string) => void) {
    this.#dir = dir;
    this.#onExpiry = onExpiry;
  }

  /** Gives the VMs whose deadline has passed. The files of VMs that are no longer suspended go. */
  async load(suspended: ReadonlySet<string>): Promise<string[]> {
    for (const id of (await readdir(this.#dir).catch(unless('ENOENT'))) ?? []) {
      const path = join(this.#dir, id);
      const read = async (): Promise<void> => {
        this.#terms.set(id, stored.parse(JSON.parse(await readFile(path, 'utf8'))));
        this.#saved.add(id);
      };
      await (suspended.has(id) ? read() : rm(path)).catch(reporting(`reading the deadline of ${id}`));
    }
    const due = [...this.#terms.keys()].filter((id) => this.isDue(id));
    for (const [id, terms] of this.#terms) if (!this.isDue(id)) this.set(id, terms);
    return due;
  }

  get(id: string): Terms {
    return this.#terms.get(id) ?? {};
  }

  isDue(id: string): boolean {
    return Date.parse(this.get(id).expiresAt ?? '') <= Date.now();
  }

  set(id: string, terms: Terms): void {
    this.#terms.set(id, terms);
    clearTimeout(this.#timers.get(id));
    if (terms.expiresAt === undefined || this.#isStopped) return;
    const delayMs = Math.min(Math.max(Date.parse(terms.expiresAt) - Date.now(), 0), maxTimerMs);
    const check = (): void => (this.isDue(id) ? this.#onExpiry(id) : this.set(id, terms));
    this.#timers.set(id, setTimeout(check, delayMs).unref());
  }

  /** Durably. */
  save(id: string, terms: Terms = this.get(id)): Promise<void> {
    const [path, draft] = [join(this.#dir, id), join(this.#dir, 'draft')];
    this.#saved.add(id);
    return this.#writing
      .run(async () => {
        await mkdir(this.#dir, { recursive: true });
        await writeFile(draft, JSON.stringify(terms), { mode: 0o600, flush: true });
        await rename(draft, path);
      })
      .catch(rethrow);
  }

  forget(id: string): void {
    clearTimeout(this.#timers.get(id));
    this.#timers.delete(id);
    this.#terms.delete(id);
    if (!this.#saved.delete(id)) return;
    this.#writing.run(() => rm(join(this.#dir, id), { force: true })).catch(reporting(`forgetting ${id}`));
  }

  /** For good. A later daemon takes over the deadlines that are stored. */
  stopTimers(): void {
    this.#isStopped = true;
    for (const timer of this.#timers.values()) clearTimeout(timer);
  }
}
