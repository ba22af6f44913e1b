import { join } from 'node:path';
import type { FastifyInstance } from 'fastify';
import type { Context } from '../context.js';
import { addBuildRoutes } from './build-routes.js';
import { Builds } from './builds.js';
import { Catalog } from './catalog.js';
import { addNameRoutes } from './name-routes.js';
import { findReady, type ResolvedTemplate } from './references.js';

export type { ResolvedTemplate };

const catalogs = new WeakMap<Context['settings'], Promise<Catalog>>();

export function registerTemplates(app: FastifyInstance, context: Context): void {
  app.register(async (scope) => {
    const catalog = await catalogOf(context);
    const builds = new Builds(context, catalog);
    scope.addHook('onClose', () => builds.close());
    addBuildRoutes(scope, context, catalog, builds);
    addNameRoutes(scope, context, catalog, builds);
  });
}

/** `reference` is a name or an id, perhaps with a tag or a build's id after a colon. What is not ready is a 404. */
export async function resolveTemplate(context: Context, reference: string): Promise<ResolvedTemplate> {
  const { own: _own, ...resolved } = await findReady(context, await catalogOf(context), reference);
  return resolved;
}

function catalogOf({ settings }: Context): Promise<Catalog> {
  const catalog = catalogs.get(settings) ?? Catalog.open(join(settings.dir, 'gateway', 'templates'));
  catalogs.set(settings, catalog);
  return catalog;
}
