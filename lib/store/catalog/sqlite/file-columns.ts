// The columns of a state that name files, as docs/store-format.md describes them.
import { pageBytes } from '../../../memory/options.js';
import { layerFile } from '../../layout.js';
import type { StackedLayer } from '../../manifest.js';

export interface FileColumns {
  layers: string;
  stacks: string;
  disks: string;
}

export type EncodedStack = [file: number, neededPages: number][];

export interface EncodedDisk {
  name: string;
  bytes: number;
  layers: EncodedStack;
}

export function encodeStack(
  layers: readonly StackedLayer[],
  numbers: ReadonlyMap<string, number>,
): EncodedStack {
  return layers.map(({ id, neededBytes }) => [numbers.get(layerFile(id)) as number, neededBytes / pageBytes]);
}

/** The memory's stack, which has no name, and then each disk's. */
export function stacksIn(
  row: Pick<FileColumns, 'layers' | 'stacks'>,
): (Partial<EncodedDisk> & { layers: EncodedStack })[] {
  return [{ layers: JSON.parse(row.layers) as EncodedStack }, ...(JSON.parse(row.stacks) as EncodedDisk[])];
}

export function numbersIn(entries: readonly (readonly [number, unknown])[]): number[] {
  return entries.map(([number]) => number);
}

export function fileNumbersIn(row: FileColumns): number[] {
  return numbersIn([
    ...stacksIn(row).flatMap(({ layers }) => layers),
    ...(JSON.parse(row.disks) as [number, string][]),
  ]);
}
