// When what a helper starts is ended: with its test, or with the file if its tests share it.
import { beforeAll, onTestFinished } from 'vitest';

type Ending = () => unknown;

let gathered: Ending[] | undefined;

export function atEnd(ending: Ending): void {
  if (gathered) gathered.push(ending);
  else onTestFinished(ending);
}

/** Makes one for all tests of the file. */
export function shared<Value>(make: () => Promise<Value>): () => Value {
  let value: Value;
  beforeAll(async () => {
    const endings: Ending[] = [];
    gathered = endings;
    try {
      value = await make();
    } finally {
      gathered = undefined;
    }
    return async () => {
      for (const ending of endings.reverse()) await ending();
    };
  });
  return () => value;
}
