import { once } from 'node:events';

/** Shows the test a value, and waits until it has looked. */
export async function report(value) {
  process.send({ value });
  await once(process, 'message');
}
