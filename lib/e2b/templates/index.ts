import { join } from 'node:path';
import type { FastifyInstance } from 'fastify';
import type { Context } from '../context.js';
import { addBuildRoutes } from './build-routes.js';
import { FileCatalog } from './file-catalog.js';
import { FleetBuilds } from './fleet-builds.js';
import { FleetCatalog } from './fleet-catalog.js';
import { LocalBuilds } from './local-builds.js';
import { addNameRoutes } from './name-routes.js';
import { findReady, type ResolvedTemplate } from './references.js';

export type { ResolvedTemplate };

const catalogs = new WeakMap<Context['settings'], Promise<FileCatalog>>();

export function registerTemplates(app: FastifyInstance, context: Context): void {
  app.register(async (scope) => {
    const catalog = await catalogOf(context);
    const builds =
      catalog instanceof FleetCatalog ? new FleetBuilds(context, catalog) : new LocalBuilds(context, catalog);
    scope.addHook('onClose', () => builds.close());
    addBuildRoutes(scope, context, builds);
    addNameRoutes(scope, context, builds);
  });
}

/** `reference` is a name or an id, perhaps with a tag or a build's id after a colon. What is not ready is a 404. */
export async function resolveTemplate(context: Context, reference: string): Promise<ResolvedTemplate> {
  const { own: _own, ...resolved } = await findReady(context, await catalogOf(context), reference);
  return resolved;
}

async function catalogOf({ settings, daemon }: Context): Promise<FileCatalog | FleetCatalog> {
  if (settings.isFleet) return new FleetCatalog(daemon);
  const catalog = catalogs.get(settings) ?? FileCatalog.open(join(settings.dir, 'gateway', 'templates'));
  catalogs.set(settings, catalog);
  return catalog;
}
