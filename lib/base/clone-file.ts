import { native } from './native.js';

export interface Cloned {
  reflinked: boolean;
  copiedBytes: number;
}

/** Makes a new file with the same bytes: by reflink where possible, otherwise by a copy that keeps holes. */
export async function cloneFile(from: string, to: string): Promise<Cloned> {
  const copiedBytes = await native().cloneFile(from, to);
  return { reflinked: copiedBytes === undefined, copiedBytes: copiedBytes ?? 0 };
}
