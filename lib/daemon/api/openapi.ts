import { z } from 'zod';
import { version } from '../../base/version.js';
import { hasJsonBody, type OperationName, parametersOf, type Route, routes } from './routes.js';
import { type Schema, schemas } from './schemas.js';
import { failure } from './values.js';

type JsonSchema = z.core.JSONSchema.BaseSchema;

const bytes = { 'application/octet-stream': { schema: { type: 'string', format: 'binary' } } };
const description = `The API of a store's daemon, on the Unix socket holder/socket in the store. "vmfork serve" passes it on at its port, with the key in X-API-KEY, except for the operations that are marked x-local.`;

/** The OpenAPI document. api/openapi.json is a copy. */
export function describeApi(): object {
  const named: Record<string, unknown> = {};
  const convert = (schema: z.ZodType, io: 'input' | 'output'): JsonSchema => {
    // Wrapped, so that a schema with a name becomes a reference even at the top.
    const whole = z.toJSONSchema(z.object({ schema }), {
      io,
      unrepresentable: 'any',
      override: allowNewFields(io),
    });
    const { $defs, properties } = JSON.parse(
      JSON.stringify(whole).replaceAll('#/$defs/', '#/components/schemas/'),
    );
    for (const [name, { id: _id, ...definition }] of Object.entries<JsonSchema>($defs ?? {}))
      named[name] = definition;
    return properties.schema;
  };
  const refusal = {
    description: 'A failure. 429 has Retry-After.',
    content: { 'application/json': { schema: convert(failure, 'output') } },
  };

  const paths: Record<string, Record<string, unknown>> = {};
  for (const [name, route] of Object.entries<Route>(routes)) {
    const { summary, args, result }: Schema = schemas[name as OperationName];
    paths[route.path] = {
      ...paths[route.path],
      [route.method.toLowerCase()]: {
        ...{ operationId: name, summary, ...(route.isLocal && { 'x-local': true }) },
        ...describeRequest(route, convert(args, 'input')),
        responses: { ...describeReply(route, convert(result, 'output')), default: refusal },
      },
    };
  }
  return {
    openapi: '3.1.0',
    info: { title: 'vmfork', version, description },
    security: [{ key: [] }, {}],
    paths,
    components: {
      schemas: named,
      securitySchemes: { key: { type: 'apiKey', in: 'header', name: 'X-API-KEY' } },
    },
  };
}

/** A later release may add to a reply. */
function allowNewFields(io: 'input' | 'output'): (context: { jsonSchema: JsonSchema }) => void {
  return ({ jsonSchema }) => {
    if (io === 'output' && jsonSchema.additionalProperties === false)
      jsonSchema.additionalProperties = undefined;
  };
}

function describeRequest(route: Route, { properties = {}, required = [], ...rest }: JsonSchema): object {
  const inPath = parametersOf(route);
  const isParameter = (name: string): boolean => inPath.includes(name) || !hasJsonBody(route);
  const parameters = Object.entries(properties)
    .filter(([name]) => isParameter(name))
    .map(([name, schema]) => ({
      name,
      in: inPath.includes(name) ? 'path' : 'query',
      required: required.includes(name),
      schema,
    }));
  if (!hasJsonBody(route)) return { parameters, ...(route.takes && { requestBody: { content: bytes } }) };
  const needed = required.filter((name) => !isParameter(name));
  const schema = {
    ...rest,
    properties: Object.fromEntries(Object.entries(properties).filter(([name]) => !isParameter(name))),
    required: needed,
  };
  return {
    parameters,
    requestBody: { required: needed.length > 0, content: { 'application/json': { schema } } },
  };
}

function describeReply({ gives }: Route, schema: JsonSchema): object {
  if (gives === 'tunnel') return { 101: { description: 'From here on, the connection leads to the port.' } };
  if (gives === 'bytes')
    return { 200: { description: 'The bytes. A failure midway cuts the connection.', content: bytes } };
  if (gives === 'events')
    return {
      200: { description: 'A line of JSON for each event.', content: { 'application/x-ndjson': { schema } } },
    };
  return { 200: { description: 'Done.', content: { 'application/json': { schema } } } };
}
