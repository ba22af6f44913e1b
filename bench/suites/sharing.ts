import type { Suite } from '../lab.js';
import { measureDensity } from '../sharing/density.js';
import { measureSpeed } from '../sharing/speed.js';

/** Shared memory against mapped memory for its size, and against lazy memory for its speed. */
export const sharingSuite: Suite = async (lab) => {
  const results = [await measureDensity(lab), await measureSpeed(lab)];
  return {
    tables: results.flatMap(({ tables }) => tables),
    targets: results.flatMap(({ targets }) => targets),
  };
};
