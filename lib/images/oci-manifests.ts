// A registry's manifests and indexes, as an OCI layout or skopeo's `dir:` keeps them.
import { VmforkError } from '../base/errors.js';
import { runsHere } from './image-platform.js';
import {
  asArray,
  asObject,
  type Blob,
  isDigest,
  isObject,
  type Json,
  type Listed,
  type Manifest,
  type ManifestFiles,
  maxManifests,
  textsIn,
} from './manifest-files.js';

const maxIndexDepth = 8;
const manifestTypes = /\.(image\.(manifest|index)|distribution\.manifest(\.list)?)\.v\d\+/;

export async function listLayout(files: ManifestFiles): Promise<Listed[]> {
  const reader = new ManifestReader(files, (digest) => `blobs/${digest.replace(':', '/')}`);
  const { manifests } = await files.object({ path: 'index.json' });
  // An index may list the platforms of one image side by side, each under the same tag.
  const groups = new Map<string, Json[]>();
  for (const descriptor of asArray(manifests).map(asObject)) {
    const key = JSON.stringify(tagsOf(descriptor));
    if (!groups.get(key)?.push(descriptor)) groups.set(key, [descriptor]);
  }
  return [...groups].map(([key, group]) => ({
    tags: JSON.parse(key),
    read: () => reader.readIndex(group, 0),
  }));
}

export async function listDirectory(files: ManifestFiles): Promise<Listed[]> {
  const reader = new ManifestReader(files, (digest, suffix) => `${digest.split(':')[1]}${suffix}`);
  const document = await files.object({ path: 'manifest.json' });
  return [{ tags: [], read: () => reader.read(document, 'manifest.json', 0) }];
}

/** containerd and Docker put the whole name in the first, and only what follows its colon in the second. */
function tagsOf({ annotations }: Json): string[] {
  const names = ['io.containerd.image.name', 'org.opencontainers.image.ref.name'];
  return [...new Set(textsIn(names.map((name) => asObject(annotations)[name])))];
}

type PathOf = (digest: string, suffix: string) => string;

class ManifestReader {
  readonly #files: ManifestFiles;
  readonly #pathOf: PathOf;
  #count = 0;

  constructor(files: ManifestFiles, pathOf: PathOf) {
    this.#files = files;
    this.#pathOf = pathOf;
  }

  /** Other platforms' manifests are often absent, so all that is given of those is the platform. */
  async readIndex(descriptors: readonly Json[], depth: number): Promise<Manifest[]> {
    if (depth > maxIndexDepth) throw this.#files.damaged('its indexes are nested too deeply');
    const known = descriptors.filter((descriptor) => !hasOtherType(descriptor, manifestTypes));
    const usable = known.filter(({ platform }) => runsHere(asObject(platform)));
    const baseline = usable
      .filter(({ platform }) => platform)
      .map(variantOf)
      .sort()[0];
    const found: Manifest[] = [];
    for (const descriptor of known) {
      const platform = asObject(descriptor.platform);
      // Docker lists attestations under this platform.
      if (platform.os === 'unknown') continue;
      if (!runsHere(platform)) found.push({ id: String(descriptor.digest), config: platform, layers: [] });
      else if (!descriptor.platform || variantOf(descriptor) === baseline) {
        if (++this.#count > maxManifests) throw this.#files.damaged(`it has over ${maxManifests} manifests`);
        const blob = this.#blobOf(descriptor, '.manifest.json');
        found.push(...(await this.read(await this.#files.object(blob), blob.path, depth + 1)));
      }
    }
    return found;
  }

  async read(document: Json, path: string, depth: number): Promise<Manifest[]> {
    const { manifests, config, layers, schemaVersion } = document;
    if (schemaVersion === 1) return [this.#readSchema1(document, path)];
    if (Array.isArray(manifests)) return this.readIndex(manifests.map(asObject), depth);
    if (isArtifact(document)) return [];
    if (!isObject(config) || !(layers === null || Array.isArray(layers))) {
      throw this.#files.damaged(`${path} is neither a manifest nor an index`);
    }
    if (asArray(layers).some((layer) => String(asObject(layer).mediaType).endsWith('+encrypted'))) {
      const message = `${this.#files.label} is encrypted. Decrypt it with skopeo copy --decryption-key.`;
      throw new VmforkError('UNSUPPORTED', message);
    }
    return [
      {
        id: String(config.digest),
        config: await this.#files.object(this.#blobOf(config)),
        layers: asArray(layers).map((layer) => this.#blobOf(asObject(layer))),
      },
    ];
  }

  /** Docker's first format lists the topmost layer first, and has the configuration as text in its history. */
  #readSchema1({ fsLayers, history, architecture }: Json, path: string): Manifest {
    const steps = asArray(history).map((step) => parseObject(asObject(step).v1Compatibility));
    const [top] = steps;
    if (!top || steps.includes(undefined) || steps.length !== asArray(fsLayers).length) {
      throw this.#files.damaged(`the history in ${path} does not describe its layers`);
    }
    const layers = asArray(fsLayers)
      .filter((_, index) => steps[index]?.throwaway !== true)
      .map((layer) => this.#blobOf({ digest: asObject(layer).blobSum }));
    return { id: path, config: { architecture, ...top }, layers: layers.reverse() };
  }

  #blobOf({ digest, urls }: Json, suffix = ''): Blob {
    if (!isDigest(digest)) throw this.#files.damaged('a digest is missing or malformed');
    return { path: this.#pathOf(digest, suffix), digest, isForeign: textsIn(urls).length > 0 };
  }
}

/** Every processor runs the lowest variant, where amd64/v3 needs a recent one. */
function variantOf({ platform }: Json): string {
  return String(asObject(platform).variant || 'v1');
}

/** Such as a signature or an SBOM, which registries keep beside an image. */
function isArtifact({ artifactType, config, layers }: Json): boolean {
  return (
    Boolean(artifactType) ||
    hasOtherType(config, /image\.(config\.)?v1\+json$/) ||
    asArray(layers).some((layer) => hasOtherType(layer, /\btar\b/))
  );
}

function hasOtherType(descriptor: unknown, expected: RegExp): boolean {
  const { mediaType } = asObject(descriptor);
  return typeof mediaType === 'string' && mediaType !== '' && !expected.test(mediaType);
}

function parseObject(text: unknown): Json | undefined {
  try {
    const value: unknown = JSON.parse(String(text));
    return isObject(value) ? value : undefined;
  } catch {
    return undefined;
  }
}
