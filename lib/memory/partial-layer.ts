// Layers whose pages are not all here yet. A fault or a drive's request on such a page waits for its fetcher.
import { attemptAll, reporting } from '../base/diagnostics.js';
import { native } from '../base/native.js';
import type { FetchListener, Handle } from '../base/native-types.js';

export interface Fetcher {
  /** Resolves once the presence file marks those slots. A failure ends whoever waits for them. */
  fetch(first: number, count: number): Promise<void>;
  /** Called when no image uses the layer any more. */
  close(): unknown;
}

const fetchers = new Map<number, Fetcher>();
let lastId = 0;

export function partialLayer(
  layer: Handle<'layer'>,
  presence: Handle<'file'>,
  fetcher: Fetcher,
): Handle<'layer'> {
  if (lastId === 0) native().setFetchListener(listen);
  const handle = native().partialLayer(layer, presence, ++lastId);
  fetchers.set(lastId, fetcher);
  return handle;
}

export function slotsFrom(first: number, count: number): Uint32Array {
  return new Uint32Array(count).map((_, index) => first + index);
}

const listen: FetchListener = (id, waiting, first = 0, count = 0) => {
  const fetcher = fetchers.get(id) as Fetcher;
  if (!waiting) {
    fetchers.delete(id);
    return void attemptAll('closing a fetched layer', [fetcher.close()]);
  }
  fetcher
    .fetch(first, count)
    .then(
      () => native().finishFetch(waiting, undefined),
      (error: Error) => native().finishFetch(waiting, error.message),
    )
    .catch(reporting('ending a fetch'));
};
