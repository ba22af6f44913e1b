import { native } from '#lib/base/native.js';

/** Stops every drain, so that a test decides what happens before, during and after one. */
export async function holdDrains() {
  const hold = await native().holdDrains();
  return {
    /** Lets each drain take one step. */
    step: () => native().stepDrains(),
    release: () => native().drop(hold),
  };
}
