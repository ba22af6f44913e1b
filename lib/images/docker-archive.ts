// What `docker save` writes, and with it Podman, crane and skopeo's docker-archive.
import {
  asObject,
  type Blob,
  isDigest,
  type Json,
  type Listed,
  type Manifest,
  type ManifestFiles,
  maxLayers,
  maxManifests,
  textsIn,
} from './manifest-files.js';
import type { Tree } from './tree.js';

const layerIdPattern = /^[0-9a-f]{64}$/;

export function isDockerManifest(value: unknown): value is unknown[] {
  return Array.isArray(value) && typeof asObject(value[0]).Config === 'string';
}

export function listDockerImages(files: ManifestFiles, entries: readonly unknown[]): Listed[] {
  return entries.map(asObject).map((entry) => ({
    tags: textsIn(entry.RepoTags),
    read: async () => [await readEntry(files, entry)],
  }));
}

async function readEntry(files: ManifestFiles, { Config, Layers, LayerSources }: Json): Promise<Manifest> {
  const paths = textsIn(Layers);
  const isList = Layers === null || (Array.isArray(Layers) && Layers.length === paths.length);
  if (typeof Config !== 'string' || !isList) throw files.damaged('manifest.json lacks Config or Layers');
  const config = await files.object(toBlob(Config));
  const diffIds = textsIn(asObject(config.rootfs).diff_ids);
  const layers = paths.map((path, index) => ({
    ...toBlob(path),
    isForeign: textsIn(asObject(asObject(LayerSources)[diffIds[index] ?? '']).urls).length > 0,
  }));
  const hex = /[0-9a-f]{64}/.exec(Config)?.[0];
  return { id: hex ? `sha256:${hex}` : Config, config, layers };
}

/** Since Docker 25 the files are those of an OCI layout, whose names are digests. */
function toBlob(path: string): Blob {
  const digest = /^blobs\/(\w+)\/(\w+)$/.exec(path)?.slice(1).join(':');
  return isDigest(digest) ? { path, digest } : { path };
}

/** Before Docker 1.10 there was no manifest, only a directory for each layer that names its parent. */
export function legacyLayerIds(tree: Tree): string[] {
  const isLayer = (name: string): boolean =>
    layerIdPattern.test(name) && ['json', 'layer.tar'].some((file) => tree.find(`${name}/${file}`));
  return [...tree.root.entries.keys()].filter(isLayer);
}

export async function listLegacyImages(files: ManifestFiles): Promise<Listed[]> {
  const tags = new Map<unknown, string[]>();
  const repositories = files.has('repositories') ? await files.object({ path: 'repositories' }) : {};
  for (const [name, versions] of Object.entries(repositories)) {
    for (const [version, id] of Object.entries(asObject(versions))) {
      tags.set(id, [...(tags.get(id) ?? []), `${name}:${version}`]);
    }
  }
  const tops = tags.size > 0 ? [...tags.keys()] : await childlessLayers(files);
  return tops.map((id) => ({ tags: tags.get(id) ?? [], read: async () => [await readChain(files, id)] }));
}

/** An image that was saved by its id has no `repositories`. */
async function childlessLayers(files: ManifestFiles): Promise<unknown[]> {
  const ids = legacyLayerIds(files.tree);
  if (ids.length > maxManifests)
    throw files.damaged(`it has no repositories, and over ${maxManifests} layers`);
  const tops = new Set<unknown>(ids);
  for (const id of ids) tops.delete((await files.object({ path: `${id}/json` })).parent);
  return [...tops];
}

async function readChain(files: ManifestFiles, top: unknown): Promise<Manifest> {
  const ids: string[] = [];
  let config: Json | undefined;
  // One more than the limit is enough for the image to be refused.
  for (let id = top; (id || !config) && ids.length <= maxLayers; ) {
    if (typeof id !== 'string' || !layerIdPattern.test(id)) throw files.damaged("a layer's id is malformed");
    if (ids.includes(id)) throw files.damaged(`the layer ${id} is its own ancestor`);
    ids.unshift(id);
    const description = await files.object({ path: `${id}/json` });
    config ??= description;
    id = description.parent;
  }
  return { id: String(top), config: config ?? {}, layers: ids.map((id) => ({ path: `${id}/layer.tar` })) };
}
