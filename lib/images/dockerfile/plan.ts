// Decides which stages to build and from what, and finds the mistakes that need no image to be found.
import { VmforkError } from '../../base/errors.js';
import type { RootSource } from '../root-source.js';
import { expand } from './expand.js';
import type { ImageNames } from './image-names.js';
import type { From, Instruction, Located } from './instructions.js';
import type { DockerfileOptions } from './options.js';
import { parseDockerfile } from './parse.js';
import { at, errorAt, invalid, located, quoted } from './place.js';
import { emptyConfig, type Scope, Settings } from './settings.js';
import { readText } from './text.js';

export type Step = Exclude<Instruction, { kind: 'from' | 'unsupported' }>;

export interface Image {
  kind: 'image';
  name: string;
  /** Absent for `scratch`. */
  source: RootSource | undefined;
}

export interface StagePlan {
  kind: 'stage';
  from: Located<From>;
  base: Origin;
  steps: Step[];
  /** What each `--from` names. */
  origins: Map<string, Origin>;
}

export type Origin = Image | StagePlan;

export interface Plan {
  scope: Scope;
  /** Those that the target needs, in the file's order. The target is the last. */
  stages: StagePlan[];
}

interface Section {
  from: Located<From>;
  instructions: Exclude<Instruction, { kind: 'from' }>[];
}

const architecture: string = process.arch === 'x64' ? 'amd64' : process.arch;
const hostPlatform = new RegExp(
  `^(linux|(linux/)?(${architecture}${process.arch === 'x64' ? '|x86[_-]64' : ''})(/v\\d)?)$`,
  'i',
);

export async function planBuild(path: string, options: DockerfileOptions, names: ImageNames): Promise<Plan> {
  const text = await readText(path);
  const { instructions, escapeChar } = parseDockerfile(text);
  const { preamble, sections } = splitStages(instructions);
  if (sections.length === 0) {
    throw errorAt({ file: text.file, line: 1 }, 'INVALID_FILE', 'The file has no FROM. Start it with one.');
  }
  const target = findTarget(sections, options.target, path);
  const scope = globalScope(preamble, escapeChar, options, target.from.name);
  const plans = new Map<Section, StagePlan>();
  const images = new Map<string, Image>();

  async function imageOf(name: string): Promise<Image> {
    const image = images.get(name) ?? { kind: 'image', name, source: await names.sourceOf(name) };
    images.set(name, image);
    return image;
  }

  /** As in Docker, a source with the name of a stage replaces all of that stage. */
  function replacementOf({ from: { name } }: Section): Promise<Image> | undefined {
    return name !== undefined && names.isGiven(name) ? imageOf(name) : undefined;
  }

  function refer(section: Section): Promise<Origin> {
    return replacementOf(section) ?? planOf(section);
  }

  async function baseOf({ base, platform }: From, earlier: readonly Section[]): Promise<Origin> {
    const [name = '', wanted] = [base, platform ?? ''].map((word) =>
      expand(word, { escapeChar, values: scope.globals }),
    );
    if (wanted && !hostPlatform.test(wanted)) {
      throw new VmforkError(
        'UNSUPPORTED_PLATFORM',
        `${quoted(wanted)} does not run here. Use linux/${architecture}.`,
      );
    }
    if (name === '')
      throw invalid(`${quoted(base)} is empty. Give it a value with an ARG before the first FROM.`);
    const section = named(earlier, name);
    return section ? refer(section) : imageOf(name);
  }

  async function originOf(name: string, earlier: readonly Section[]): Promise<Origin> {
    if (name.includes('$'))
      throw invalid('--from cannot hold a variable. Use it in a FROM, and name that stage.');
    const isIndex = /^\d+$/.test(name);
    const section = isIndex ? earlier[Number(name)] : named(earlier, name);
    if (section) return refer(section);
    if (!isIndex && !named(sections, name)) return imageOf(name);
    throw invalid(`--from=${name} is not an earlier stage. Put that stage before this one.`);
  }

  async function planOf(section: Section): Promise<StagePlan> {
    const known = plans.get(section);
    if (known) return known;
    const { from } = section;
    const earlier = sections.slice(0, sections.indexOf(section));
    const replacement = replacementOf(section);
    const base = await (replacement ?? baseOf(from, earlier)).catch((error) =>
      Promise.reject(located(from.place, error)),
    );
    const plan: StagePlan = { kind: 'stage', from, base, steps: [], origins: new Map() };
    for (const step of replacement ? [] : section.instructions) {
      if (step.kind === 'unsupported') throw errorAt(step.place, 'UNSUPPORTED', step.message);
      plan.steps.push(step);
      if (step.kind !== 'copy' || step.from === undefined) continue;
      const origin = await originOf(step.from, earlier).catch((error) =>
        Promise.reject(located(step.place, error)),
      );
      plan.origins.set(step.from, origin);
    }
    plans.set(section, plan);
    return plan;
  }

  await planOf(target);
  return { scope, stages: sections.flatMap((section) => plans.get(section) ?? []) };
}

function splitStages(instructions: readonly Instruction[]): { preamble: Instruction[]; sections: Section[] } {
  const [preamble, sections]: [Instruction[], Section[]] = [[], []];
  for (const instruction of instructions) {
    if (instruction.kind === 'from') sections.push({ from: instruction, instructions: [] });
    else (sections.at(-1)?.instructions ?? preamble).push(instruction);
  }
  return { preamble, sections };
}

function named(sections: readonly Section[], name: string): Section | undefined {
  return sections.findLast(({ from }) => from.name === name.toLowerCase());
}

function findTarget(sections: readonly Section[], target: string | undefined, path: string): Section {
  const found = target === undefined ? sections.at(-1) : named(sections, target);
  if (found) return found;
  const names = sections.flatMap(({ from }) => from.name ?? []);
  const remedy =
    names.length > 0 ? `Its stages are ${names.join(', ')}.` : 'Name one with FROM image AS name.';
  throw new VmforkError('NOT_FOUND', `${path} has no stage ${quoted(target ?? '')}. ${remedy}`, { target });
}

function globalScope(
  preamble: readonly Instruction[],
  escapeChar: string,
  options: DockerfileOptions,
  targetName = 'default',
): Scope {
  const buildArgs = new Map(Object.entries(options.buildArgs ?? {}));
  const platform = {
    PLATFORM: `linux/${architecture}`,
    OS: 'linux',
    OSVERSION: '',
    ARCH: architecture,
    VARIANT: '',
  };
  const predefined = Object.entries(platform).flatMap(([part, value]): [string, string][] => [
    [`BUILD${part}`, value],
    [`TARGET${part}`, value],
  ]);
  // No ENV holds before the first FROM, not even the default PATH.
  const before = new Settings(
    { escapeChar, buildArgs, globals: new Map() },
    { ...emptyConfig, env: ['PATH='] },
  );
  before.apply({ kind: 'arg', pairs: [...predefined, ['TARGETSTAGE', targetName]] });
  for (const instruction of preamble) {
    if (instruction.kind !== 'arg') {
      throw errorAt(
        instruction.place,
        'INVALID_FILE',
        'Only ARG may come before the first FROM. Move the line down.',
      );
    }
    at(instruction.place, () => before.apply(instruction));
  }
  return { escapeChar, buildArgs, globals: new Map(Object.entries(before.args)) };
}
