// An image cannot be a build's base. So a template keeps its steps, which come from the cache for the next.
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { privateFile } from '../../store/file-system.js';
import { ApiError, type Context } from '../context.js';
import type { Build, Catalog } from './catalog.js';
import type { Recipe } from './dockerfile.js';
import { findReady } from './references.js';
import type { BuildStart } from './requests.js';

const fileName = 'recipe.json';

/** `parentDir` holds the archives of the inherited steps. */
export async function recipeFor(
  context: Context,
  catalog: Catalog,
  build: Build,
  request: BuildStart,
): Promise<[Recipe, parentDir?: string]> {
  const { fromImage, fromTemplate } = request;
  if (fromImage && !fromTemplate) return [extend({ fromImage, steps: [], inherited: 0 }, build, request)];
  if (fromImage || !fromTemplate) throw new ApiError(400, 'Give either fromImage or fromTemplate.');
  const { own } = await findReady(context, catalog, fromTemplate);
  if (!own) {
    const message = `fromTemplate needs a template that was built through this API, and ${JSON.stringify(fromTemplate)} is a snapshot or an image of "vmfork build". Use fromImage.`;
    throw new ApiError(400, message);
  }
  const parentDir = catalog.dirOf(own.template, own.build);
  return [extend(JSON.parse(await readFile(join(parentDir, fileName), 'utf8')), build, request), parentDir];
}

export function saveRecipe(dir: string, recipe: Recipe): Promise<void> {
  return writeFile(join(dir, fileName), JSON.stringify(recipe), { mode: privateFile, flush: true });
}

function extend(base: Recipe, build: Build, request: BuildStart): Recipe {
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
