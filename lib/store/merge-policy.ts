export interface LayerSizes {
  storedBytes: number;
  visibleBytes: number;
}

const maxLayers = 16;
const minHiddenBytes = 2 ** 20;

/**
 * Picks the layers that are mostly hidden, and the smallest when there are many, as the addon does for
 * layers that were never kept. A page is thus copied a logarithmic number of times, however long the chain.
 */
export function worthMerging<Layer extends LayerSizes>(layers: readonly Layer[]): Layer[] {
  const chosen: Layer[] = [];
  let chosenBytes = 0;
  for (const layer of layers.toSorted((a, b) => a.visibleBytes - b.visibleBytes)) {
    const isSmall = chosen.length < maxLayers / 2 || layer.visibleBytes <= chosenBytes / 2;
    const isMostlyHidden = layer.storedBytes >= 2 * layer.visibleBytes + minHiddenBytes;
    if (isMostlyHidden || (layers.length > maxLayers && isSmall)) {
      chosen.push(layer);
      chosenBytes += layer.visibleBytes;
    }
  }
  return chosen;
}
