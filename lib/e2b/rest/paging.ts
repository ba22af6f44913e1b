import type { FastifyReply } from 'fastify';
import { z } from 'zod';

export const paging = z.object({
  limit: z.coerce.number().int().min(1).max(1000).default(100),
  nextToken: z
    .string()
    .regex(/^[\w-]{0,1024}$/)
    .optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
});

/** The token holds the last key and no position, so items that come or go move no other between pages. */
export function pageOf<Item>(
  items: readonly Item[],
  keyOf: (item: Item) => string,
  { limit, nextToken, order }: z.infer<typeof paging>,
  reply: Pick<FastifyReply, 'header'>,
): Item[] {
  const follows = (a: string, b: string): boolean => (order === 'asc' ? a > b : a < b);
  const after = nextToken ? Buffer.from(nextToken, 'base64url').toString() : undefined;
  const rest = items
    .filter((item) => after === undefined || follows(keyOf(item), after))
    .sort((a, b) => (follows(keyOf(a), keyOf(b)) ? 1 : -1));
  if (rest.length > limit) {
    reply.header('x-next-token', Buffer.from(keyOf(rest[limit - 1] as Item)).toString('base64url'));
  }
  return rest.slice(0, limit);
}
