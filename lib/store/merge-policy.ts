import { native } from '../base/native.js';

export interface LayerSizes {
  storedBytes: number;
  neededBytes: number;
}

/** The layers that a merge should replace, by the rule in native/pages/compaction.hpp. */
export function worthMerging<Layer extends LayerSizes>(layers: readonly Layer[]): Layer[] {
  return native()
    .worthMerging(layers)
    .map((index) => layers[index] as Layer);
}
