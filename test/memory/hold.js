import { native } from '#lib/base/native.js';

/** Stops every drain, so that a test decides what happens before, during and after one. */
export async function holdDrains() {
  let current = native().newCancellation();
  await native().holdDrains(current);
  return {
    /** Lets each drain take one step. */
    async step() {
      const previous = current;
      current = native().newCancellation();
      const next = native().holdDrains(current);
      native().cancel(previous);
      await next;
    },
    release: () => native().cancel(current),
  };
}
