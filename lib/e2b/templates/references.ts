// What a template's name stands for: a build of the gateway's, or else any snapshot in the store.
import { z } from 'zod';
import { unless } from '../../base/errors.js';
import type { ResultOf } from '../../daemon/client.js';
import { ApiError, type Context } from '../context.js';
import { type Build, type Catalog, findBuild, snapshotOf, type Template } from './catalog.js';
import type { Defaults } from './dockerfile.js';
import { defaultTag, splitReference } from './requests.js';

export interface ResolvedTemplate {
  /** For the daemon's `restore`. */
  from: string;
  templateID: string;
  alias?: string;
  defaults: Defaults;
}

export interface Found extends ResolvedTemplate {
  /** Unless it is a plain snapshot. */
  own?: { template: Template; build: Build };
}

const storedDefaults = z.object({ user: z.string().optional(), cwd: z.string().optional() }).catch({});

export async function findReady(context: Context, catalog: Catalog, reference: string): Promise<Found> {
  const [name, tag = defaultTag] = splitReference(reference);
  const template = await catalog.find(name);
  const build = template && findBuild(template, tag);
  if (template && build?.status === 'ready') {
    const [from, defaults] = [snapshotOf(template, build), build.defaults ?? {}];
    return { from, templateID: template.id, alias: template.name, defaults, own: { template, build } };
  }
  const found = build?.id === tag ? undefined : await findSnapshot(context, reference);
  if (!found) throw missing(reference, build);
  const [from, { id, name: alias, metadata }] = found;
  return { from, templateID: id, ...(alias && { alias }), defaults: storedDefaults.parse(metadata.e2b) };
}

/** The default tag may be written or left out, whichever way the snapshot was named. */
export async function findSnapshot(
  { daemon }: Context,
  reference: string,
): Promise<[reference: string, info: ResultOf<'getSnapshot'>] | undefined> {
  const [name, tag] = splitReference(reference);
  const other = tag === undefined ? [`${name}:${defaultTag}`] : tag === defaultTag ? [name] : [];
  for (const snapshot of [reference, ...other]) {
    if (snapshot.length > 255 || /^\.{0,2}$|[\0\p{Surrogate}]/u.test(snapshot)) continue;
    const info = await daemon.call('getSnapshot', { snapshot }).catch(unless('NOT_FOUND'));
    if (info) return [snapshot, info];
  }
  return undefined;
}

/** Harbor looks for the words "does not exist". */
export function missing(reference: string, build?: Build): ApiError {
  let remedy = 'Check the name, or build it.';
  if (build) remedy = build.status === 'error' ? 'Its build failed.' : 'Its build has not ended yet.';
  else if (splitReference(reference)[0] === 'base') {
    remedy = `It is the SDKs' default. Name another, or build it: Template.build(Template().fromImage('python:3.12'), 'base')`;
  }
  return new ApiError(
    404,
    `The template ${JSON.stringify(reference.slice(0, 300))} does not exist. ${remedy}`,
  );
}
