import type { Context } from './context.js';
import type { Limits } from './limits.js';
import type { Sandboxes } from './sandboxes.js';
import type { Streams } from './streams.js';
import type { Tokens } from './tokens.js';

/** What the parts of one gateway share. */
export interface Services extends Context {
  limits: Limits;
  tokens: Tokens;
  sandboxes: Sandboxes;
  streams: Streams;
}
