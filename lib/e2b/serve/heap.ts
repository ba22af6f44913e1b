import { setFlagsFromString } from 'node:v8';

/**
 * Left alone, V8 lets garbage reach three times the live heap, which over minutes looks like a leak.
 * Call it after starting up, since any change of flags voids the compiled code that comes with Node.
 */
export function keepHeapFlat(): void {
  setFlagsFromString('--heap-growing-percent=25');
}
