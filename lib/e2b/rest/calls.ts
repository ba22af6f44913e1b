// What the handlers of REST calls share.
import type { FastifyReply, FastifyRequest, RouteHandlerMethod } from 'fastify';
import { z } from 'zod';
import { VmforkError } from '../../base/errors.js';
import { ApiError } from '../context.js';
import { notOffered } from '../failures.js';
import { whenClosed } from '../http.js';
import { MissingSandbox } from '../sandboxes.js';

export interface Call {
  request: FastifyRequest;
  reply: FastifyReply;
  signal: AbortSignal;
  /** The sandbox in the path, not yet checked. */
  id: string;
}

export const seconds = z
  .int()
  .min(0)
  .max(2 ** 30);
export const defaultSeconds = 300;

/** Python's SDK needs the exact status. */
export function answering(status: number, work: (call: Call) => Promise<unknown>): RouteHandlerMethod {
  return async (request, reply) => {
    const { id = '' } = request.params as { id?: string };
    reply.code(status);
    try {
      return reply.send(await work({ request, reply, id, signal: whenClosed(reply.raw) }));
    } catch (error) {
      if (!(error instanceof VmforkError)) throw error;
      if (id && error.code === 'NOT_FOUND') throw new MissingSandbox(id);
      throw error.state === 'suspended' ? paused(409, id) : error;
    }
  };
}

export function paused(status: number, id: string): ApiError {
  return new ApiError(status, `The sandbox ${id} is paused. Resume it with Sandbox.connect first.`);
}

/** Every field is optional. One that we do not know is refused by its name, unless it asks for nothing. */
export function fields<Shape extends z.ZodRawShape>(
  shape: Shape,
  prefix = '',
): z.ZodType<Partial<z.infer<z.ZodObject<Shape>>>> {
  const sift = (given: unknown = {}): unknown => {
    if (typeof given !== 'object' || given === null || Array.isArray(given)) return given;
    const entries = Object.entries(given).filter(([, value]) => value !== null);
    const [unknown] = entries.find(([name, value]) => !Object.hasOwn(shape, name) && !isEmpty(value)) ?? [];
    if (unknown !== undefined) throw notOffered(`${prefix}${unknown.slice(0, 100)}`);
    return Object.fromEntries(entries);
  };
  return z.preprocess(sift, z.object(shape).partial()) as never;
}

function isEmpty(value: unknown): boolean {
  return (
    value === false ||
    value === '' ||
    (typeof value === 'object' && Object.keys(value as object).length === 0)
  );
}

export function checkKeepsMemory(name: string, keeps: boolean | undefined): void {
  if (keeps === false) throw notOffered(`${name}: false, which keeps only the disk`);
}

/** For `.catch()` on what starts VMs. Harnesses wait for room when they see these words. */
export function explainFullHost(error: unknown): never {
  if (!(error instanceof VmforkError && error.code === 'RESOURCE_LIMIT') || error.systemCode) throw error;
  throw new ApiError(
    429,
    `The host has reached its maximum number of concurrent sandboxes. ${error.message}`,
  );
}
