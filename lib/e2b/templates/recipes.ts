// An image cannot be a build's base. So a template keeps its steps, which come from the cache for the next.
import { ApiError, type Context } from '../context.js';
import type { Build, Catalog, Template } from './catalog.js';
import type { Recipe } from './dockerfile.js';
import { findReady } from './references.js';
import type { BuildStart } from './requests.js';

/** Gives nothing for a build from an image. */
export async function parentOf(
  context: Context,
  catalog: Catalog,
  { fromImage, fromTemplate }: BuildStart,
): Promise<{ template: Template; build: Build } | undefined> {
  if (fromImage && !fromTemplate) return undefined;
  if (fromImage || !fromTemplate) throw new ApiError(400, 'Give either fromImage or fromTemplate.');
  const { own } = await findReady(context, catalog, fromTemplate);
  if (own) return own;
  const message = `fromTemplate needs a template that was built through this API, and ${JSON.stringify(fromTemplate)} is a snapshot or an image of "vmfork build". Use fromImage.`;
  throw new ApiError(400, message);
}

export function extend(parent: Recipe | undefined, build: Build, request: BuildStart): Recipe {
  const base: Recipe = parent ?? { fromImage: request.fromImage as string, steps: [], inherited: 0 };
  const given = request.steps ?? [];
  const saltAt = firstForced(request);
  const own = given.map(({ type, args }, at) => ({ type, args, ...(at === saltAt && { salt: build.id }) }));
  const { startCmd, readyCmd } = request.startCmd || request.readyCmd ? request : base;
  return {
    ...{ fromImage: base.fromImage, steps: [...base.steps, ...own], inherited: base.steps.length },
    ...{ startCmd: startCmd ?? undefined, readyCmd: readyCmd ?? undefined },
  };
}

/** A whole build from an image is forced with `noCache`, which would also rerun another template's steps. */
function firstForced({ force, fromTemplate, steps }: BuildStart): number | undefined {
  if (force) return fromTemplate ? 0 : undefined;
  return steps?.findIndex((step) => step.force);
}
