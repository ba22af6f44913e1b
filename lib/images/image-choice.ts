// Which of an archive's images is meant.
import { VmforkError } from '../base/errors.js';
import { runsHere, wrongPlatform } from './image-platform.js';
import type { Listed, Manifest, ManifestFiles } from './manifest-files.js';

type Tagged = Manifest & Pick<Listed, 'tags'>;

const maxShownTags = 20;

export async function chooseImage(
  files: ManifestFiles,
  listed: readonly Listed[],
  tag: string | undefined,
): Promise<Manifest> {
  const { label } = files;
  const named = tag === undefined ? [] : withTag(listed, tag);
  const found = await readAll(named.length > 0 ? named : listed);
  if (found.length === 0) {
    const message = `${label} lists no container image${named.length > 0 ? ` as ${tag}` : ''}. Export an image, not a signature or another artifact.`;
    throw new VmforkError('INVALID_FILE', message);
  }
  const meant = found.filter(({ id }) => tag === undefined || named.length > 0 || id === tag);
  if (meant.length === 0) throw ambiguous('NOT_FOUND', `${label} has no image ${tag}`, found);

  const usable = meant.filter(({ config }) => runsHere(config));
  const [first] = usable;
  if (!first)
    throw wrongPlatform(
      label,
      meant.map(({ config }) => config),
    );
  const count = new Set(usable.map(({ id }) => id)).size;
  if (count === 1) return first;
  throw ambiguous('INVALID_FILE', `${label} holds ${count} images${tag ? ` as ${tag}` : ''}`, usable);
}

async function readAll(listed: readonly Listed[]): Promise<Tagged[]> {
  const found: Tagged[] = [];
  for (const { tags, read } of listed)
    found.push(...(await read()).map((manifest) => ({ ...manifest, tags })));
  return found;
}

/** The closest spelling wins. Podman puts what it builds under localhost. */
function withTag(listed: readonly Listed[], tag: string): Listed[] {
  const matchers = [
    (each: string) => each === tag,
    (each: string) => inFull(each) === inFull(tag),
    (each: string) => inFull(each) === inFull(`localhost/${tag}`),
  ];
  return (
    matchers
      .map((matches) => listed.filter(({ tags }) => tags.some(matches)))
      .find((some) => some.length > 0) ?? []
  );
}

/** As Docker completes a name: python is docker.io/library/python:latest. */
function inFull(name: string): string {
  const [, host = 'docker.io', path = ''] = /^(?:([^/]*[.:][^/]*|localhost)\/)?(.*)$/s.exec(name) ?? [];
  const registry = host === 'index.docker.io' ? 'docker.io' : host;
  const library = registry === 'docker.io' && !path.includes('/') ? 'library/' : '';
  return `${registry}/${library}${path}${path.includes(':') ? '' : ':latest'}`;
}

/** An image that has no tag of its own goes by its id. */
function ambiguous(
  code: 'NOT_FOUND' | 'INVALID_FILE',
  problem: string,
  images: readonly Tagged[],
): VmforkError {
  const usable = images.filter(({ config }) => runsHere(config));
  const owners = new Map<string, Set<string>>();
  for (const { id, tags } of usable)
    for (const tag of tags) owners.set(tag, (owners.get(tag) ?? new Set()).add(id));
  const namesOf = ({ id, tags }: Tagged): string[] => {
    const own = tags.filter((tag) => owners.get(tag)?.size === 1);
    return own.length > 0 ? own : [id];
  };
  const tags = [...new Set(usable.flatMap(namesOf))];
  const more = tags.length > maxShownTags ? ` and ${tags.length - maxShownTags} more` : '';
  const choices = `Set tag to one of ${tags.slice(0, maxShownTags).join(', ')}${more}.`;
  const remedy = tags.length > 0 ? choices : 'None of its images is for this processor, so export another.';
  return new VmforkError(code, `${problem}. ${remedy}`, { tags });
}
