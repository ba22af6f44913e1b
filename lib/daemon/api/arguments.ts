import { z } from 'zod';
import { hasJsonBody, type OperationName, routes } from './routes.js';
import { type ArgsOf, schemas } from './schemas.js';

export interface RequestParts {
  params?: unknown;
  query?: unknown;
  body?: unknown;
}

/** Gathers an operation's arguments from the parts of its request, and checks them. */
export function readArguments<Name extends OperationName>(
  name: Name,
  { params, query, body }: RequestParts,
): ArgsOf<Name> {
  const schema: z.ZodObject = schemas[name].args;
  const typed = (texts: unknown): [string, unknown][] =>
    Object.entries(texts ?? {}).map(([key, text]) => [
      key,
      fromText(Object.hasOwn(schema.shape, key) ? schema.shape[key] : undefined, text),
    ]);
  const given = hasJsonBody(routes[name])
    ? body === undefined
      ? {}
      : body
    : Object.fromEntries(typed(query));
  if (typeof given !== 'object' || given === null || Array.isArray(given)) {
    throw new TypeError('The body must be a JSON object, with the content type application/json.');
  }
  const { data, error } = schema.safeParse(Object.fromEntries([...Object.entries(given), ...typed(params)]));
  if (!error) return data as ArgsOf<Name>;
  const [{ path, message }] = error.issues as [z.core.$ZodIssue];
  throw new TypeError(
    `${path.length > 0 ? `The option ${z.core.toDotPath(path)}` : 'The request'} is not valid. ${message}.`.slice(
      0,
      1000,
    ),
  );
}

/** Text that is not of the schema's type stays text, which the schema then refuses. */
function fromText(schema: z.ZodType | undefined, text: unknown): unknown {
  const inner = schema instanceof z.ZodOptional ? schema.unwrap() : schema;
  if (inner instanceof z.ZodArray) return [text].flat();
  if (inner instanceof z.ZodBoolean && (text === 'true' || text === 'false')) return text === 'true';
  return inner instanceof z.ZodNumber && typeof text === 'string' && /^-?\d+$/.test(text)
    ? Number(text)
    : text;
}
