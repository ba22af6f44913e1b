// What clients send about templates, with its bounds.
import { z } from 'zod';

export const defaultTag = 'default';
export const maxSteps = 200;
export const maxTags = 64;

const uuid = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

export const templateName = z
  .string()
  .regex(/^[a-z0-9][\w./-]{0,127}$/i, 'A name has up to 128 letters, digits, "_", ".", "/" and "-"');

export const tag = z
  .string()
  .regex(/^\w[\w.-]{0,127}$/, 'A tag has up to 128 letters, digits, "_", "." and "-"')
  .refine((given) => !uuid.test(given), "A tag cannot look like a build's id");

export const filesHash = z
  .string()
  .regex(/^[\w-]{1,128}$/, 'A hash has up to 128 letters, digits, "_" and "-"');

const reference = z.string().min(1).max(255);
const tags = z.array(tag).max(maxTags);

/** The kernel takes no longer argument. */
const text = z
  .string()
  .refine((given) => Buffer.byteLength(given) < 2 ** 17, 'Text must be under 128 KiB. Put it in a file')
  .refine((given) => !given.includes('\0'), 'Text cannot hold NUL');

const notOffered = (remedy: string): z.ZodType => z.null(`vmfork does not offer this. ${remedy}`).optional();

export const buildRequest = z.object({
  name: z.string().max(257).nullish(),
  alias: z.string().max(257).nullish(),
  tags: tags.nullish(),
  cpuCount: z.int().min(1).max(32).nullish(),
  memoryMB: z
    .int()
    .min(128)
    .max(2 ** 20)
    .nullish(),
  minFreeDiskMb: z
    .int()
    .min(0)
    .max(2 ** 20)
    .nullish(),
  maxCpuCount: notOffered('Set cpuCount'),
  maxMemoryMB: notOffered('Set memoryMB'),
});

const step = z.object({
  type: z.enum(['RUN', 'COPY', 'ENV', 'WORKDIR', 'USER']),
  args: z.array(text).min(1).max(2000),
  filesHash: filesHash.nullish(),
  force: z.boolean().nullish(),
});

export const buildStart = z.object({
  fromImage: z.string().min(1).max(512).nullish(),
  fromTemplate: reference.nullish(),
  fromImageRegistry: notOffered('Leave the credentials out, and run "skopeo login" as the user that serves'),
  force: z.boolean().nullish(),
  steps: z.array(step).max(maxSteps).nullish(),
  startCmd: text.nullish(),
  readyCmd: text.nullish(),
});

export const tagAssignment = z.object({ target: reference, tags: tags.min(1) });
export const tagRemoval = z.object({ name: reference, tags: tags.min(1) });

export const logQuery = z.object({
  logsOffset: z.coerce.number().int().min(0).default(0),
  limit: z.coerce.number().int().min(0).max(1000).default(1000),
});

const list = z
  .string()
  .transform((given) => given.split(','))
  .optional();

export const buildFilter = z.object({ statuses: list, tags: list });

export type BuildStart = z.infer<typeof buildStart>;
export type Step = z.infer<typeof step>;

/** A name can hold no colon, so a tag or a build's id follows the first. */
export function splitReference(given: string): [name: string, tag: string | undefined] {
  const colon = given.indexOf(':');
  return colon < 0 ? [given, undefined] : [given.slice(0, colon), given.slice(colon + 1)];
}
