import { inspect } from 'node:util';

function complaint(name: string, expected: string, value: unknown): string {
  const shown = inspect(value, { depth: 0, maxStringLength: 60, maxArrayLength: 4, breakLength: Infinity });
  return `${name} must be ${expected}, but got ${shown}.`;
}

export function wrongType(name: string, expected: string, value: unknown): TypeError {
  return new TypeError(complaint(name, expected, value));
}

export function outOfRange(name: string, expected: string, value: unknown): RangeError {
  return new RangeError(complaint(name, expected, value));
}

export function checkInteger(name: string, value: unknown, min: number, max: number): number {
  const expected = `an integer from ${min} to ${max}`;
  if (typeof value !== 'number') throw wrongType(name, expected, value);
  if (!Number.isInteger(value) || value < min || value > max) throw outOfRange(name, expected, value);
  return value;
}

/** Text that may reach the operating system, which would cut it at a NUL. */
export function checkText(name: string, value: unknown): string {
  if (typeof value !== 'string' || value === '' || value.includes('\0')) {
    throw wrongType(name, 'a non-empty string without NUL characters', value);
  }
  return value;
}

export function checkBoolean(name: string, value: unknown): boolean {
  if (typeof value !== 'boolean') throw wrongType(name, 'true or false', value);
  return value;
}

export function checkChoice<Choice extends string>(
  name: string,
  value: unknown,
  choices: readonly Choice[],
): Choice {
  if (choices.includes(value as Choice)) return value as Choice;
  const expected = `one of ${choices.map((choice) => `'${choice}'`).join(', ')}`;
  throw (typeof value === 'string' ? outOfRange : wrongType)(name, expected, value);
}

/** Refuses unknown keys, so that a misspelt option is never silently ignored. */
export function checkOptions<Options extends object>(
  name: string,
  options: Options,
  known: readonly (keyof Options & string)[],
): Options {
  if (typeof options !== 'object' || options === null || Array.isArray(options)) {
    throw wrongType(name, 'an object', options);
  }
  const unknown = Object.keys(options).find((key) => !(known as readonly string[]).includes(key));
  if (unknown !== undefined) {
    throw new TypeError(`${name} has no option ${inspect(unknown)}. Its options are ${known.join(', ')}.`);
  }
  const { signal } = options as { signal?: unknown };
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw wrongType('signal', 'an AbortSignal', signal);
  }
  return options;
}
