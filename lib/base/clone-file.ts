import { cancellable, native } from './native.js';

export interface Cloned {
  reflinked: boolean;
  copiedBytes: number;
}

/** Makes a new file with the same bytes: by reflink where possible, otherwise by a copy that keeps holes. */
export async function cloneFile(from: string, to: string, signal?: AbortSignal): Promise<Cloned> {
  return toCloned(await cancellable(signal, (cancellation) => native().cloneFile(from, to, cancellation)));
}

/** The addon counts no bytes for a reflink. */
export function toCloned(copiedBytes: number | undefined): Cloned {
  return { reflinked: copiedBytes === undefined, copiedBytes: copiedBytes ?? 0 };
}
