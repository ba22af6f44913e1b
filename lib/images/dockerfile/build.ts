// Carries out a plan. Each step that changes files adds a layer to its stage.
import { rm, writeFile } from 'node:fs/promises';
import { dirname, posix } from 'node:path';
import { throwIfAborted } from '../../base/waiting.js';
import type { BuildProgress, SourceOptions } from '../build-steps.js';
import type { BuildCache } from '../cache.js';
import type { Change } from '../changes.js';
import { wholeFile } from '../compression.js';
import { addConfig } from '../image-config.js';
import { type Layer, Layers } from '../layers.js';
import type { RootContents } from '../root-source.js';
import { Tree, toRawPath } from '../tree.js';
import { addVolumes } from '../volumes.js';
import { Budget, type Workspace } from '../workspace.js';
import { readBase } from './bases.js';
import { Contents } from './contents.js';
import { type Context, findContext, listContext } from './context.js';
import { prepareCopy } from './copy.js';
import { Draft } from './draft.js';
import { ImageNames } from './image-names.js';
import type { Copy, Instruction, Located, Run } from './instructions.js';
import type { DockerfileOptions } from './options.js';
import { findOwner } from './owners.js';
import { filesOf } from './paths.js';
import { labelOf, located } from './place.js';
import { type Image, type Origin, type Plan, planBuild, type StagePlan, type Step } from './plan.js';
import { rehearse } from './rehearse.js';
import { emptyConfig, Settings } from './settings.js';
import { Stage } from './stage.js';
import { StepCache } from './step-cache.js';
import { readTriggers } from './triggers.js';

export type LayeredProgress = BuildProgress | { step: 'dockerfile'; message: string };

export interface RunCommand {
  argv: string[];
  /** The ARGs in scope that no ENV overrides. */
  envs: Record<string, string>;
  /** Such as "Dockerfile:7". */
  label: string;
  layerPath: string;
}

export interface BuildOptions extends DockerfileOptions, Pick<SourceOptions, 'from' | 'maxRootMiB'> {
  cache: BuildCache;
  onProgress?: (progress: LayeredProgress) => void;
}

export interface Built {
  contents: RootContents;
  /** The cache's entries for every step of every stage. */
  needs: string[];
}

/** Has a guest write the layer of a RUN. */
export type Runner = (contents: RootContents, command: RunCommand) => Promise<void>;

const scriptPath = '/etc/vmfork/script';
const maxShownLength = 200;

export class DockerfileBuild {
  readonly #options: BuildOptions;
  readonly #plan: Plan;
  readonly #context: Context;
  readonly #canRun: boolean;
  readonly #workspace: Workspace;
  readonly #maxMiB: number;
  readonly #layers: Layers;
  readonly #steps: StepCache;
  readonly #built = new Map<Origin, Stage>();
  readonly #triggers = new Map<Origin, readonly string[]>();
  /** Those that are carried out, in order. */
  readonly #instructions: Instruction[];

  private constructor(
    options: BuildOptions,
    plan: Plan,
    context: Context,
    canRun: boolean,
    workspace: Workspace,
  ) {
    this.#options = options;
    this.#plan = plan;
    this.#context = context;
    this.#canRun = canRun;
    this.#workspace = workspace;
    this.#maxMiB = options.maxRootMiB ?? 32_768;
    this.#layers = new Layers(workspace, options.cache);
    this.#steps = new StepCache(options.cache, this.#layers, workspace);
    this.#instructions = plan.stages.flatMap(({ from, steps }) => [from, ...steps]);
  }

  /** Reads and checks the Dockerfile. Nothing is pulled or run yet. */
  static async open(options: BuildOptions, canRun: boolean, workspace: Workspace): Promise<DockerfileBuild> {
    const context = await findContext(options.context ?? dirname(options.from), options.from);
    const names = new ImageNames(options.contexts ?? {}, context, workspace);
    const plan = await planBuild(options.from, options, names);
    await rehearse(plan, context, canRun, workspace);
    return new DockerfileBuild(options, plan, context, canRun, workspace);
  }

  async build(runner: Runner): Promise<Built> {
    const { stages } = this.#plan;
    for (const plan of stages) {
      this.#announce(plan.from);
      const base = await this.#within(plan.from, () => this.#stageOf(plan.base));
      const stage = await Stage.from(base, base.settings.inherit(), this.#maxMiB, this.#workspace);
      for (const step of [...(await this.#triggersOf(plan)), ...plan.steps]) {
        await this.#within(step, () => this.#perform(step, stage, plan, runner));
      }
      this.#built.set(plan, stage);
    }
    const target = await this.#stageOf(stages.at(-1) as StagePlan);
    const contents = await this.#within(this.#instructions.at(-1) as Instruction, async () => {
      const bootable = await this.#bootable(target);
      addVolumes(bootable.tree, target.settings.volumes);
      return bootable;
    });
    const layers = [...this.#built.values()].flatMap((stage) => stage.layers.map(({ key }) => key));
    return { contents, needs: [...new Set([...layers, ...this.#steps.used])] };
  }

  /** They are known only once the base has been read. */
  async #triggersOf(plan: StagePlan): Promise<Step[]> {
    const triggers = this.#triggers.get(plan.base) ?? [];
    if (triggers.length === 0) return [];
    const steps = readTriggers(triggers, plan.from.place);
    const stages = [{ ...plan, steps }];
    await rehearse({ ...this.#plan, stages }, this.#context, this.#canRun, this.#workspace);
    this.#instructions.splice(this.#instructions.indexOf(plan.from) + 1, 0, ...steps);
    return steps;
  }

  async #perform(step: Step, stage: Stage, { origins }: StagePlan, runner: Runner): Promise<void> {
    const { settings } = stage;
    if (step.kind === 'run') return this.#run(step, stage, runner);
    if (step.kind === 'copy') return this.#copy(step, stage, origins.get(step.from ?? ''));
    if (step.kind === 'workdir') {
      settings.workdir = posix.resolve('/', settings.workdir, settings.expand(step.value));
      return this.#makeWorkdir(stage, settings.user, step);
    }
    this.#announce(step);
    settings.apply(step);
  }

  async #run(step: Located<Run>, stage: Stage, runner: Runner): Promise<void> {
    const { settings } = stage;
    const { env, user, workdir } = settings.config;
    const script = step.isScript ? String(step.command) : undefined;
    const argv = settings.argvOf(step.isScript ? scriptPath : step.command);
    await this.#makeWorkdir(stage, 'root');
    await this.#addLayer(stage, ['run', argv, script, env, settings.args, user, workdir], step, async () => {
      const contents = await this.#bootable(stage);
      const source = this.#workspace.newPath();
      if (script !== undefined) {
        await writeFile(source, script);
        const attributes = { mode: 0o755, uid: 0, gid: 0, mtimeSeconds: 0 };
        contents.tree.add(scriptPath, { ...attributes, ...(await wholeFile(source)), type: 'file' });
      }
      const [label, layerPath] = [labelOf(step.place), this.#workspace.newPath()];
      await runner(contents, { argv, envs: { ...settings.proxies, ...settings.args }, label, layerPath });
      const tar = { ...(await wholeFile(layerPath)), label: "The step's layer" };
      const layer = await this.#layers.convert(tar, undefined, new Budget(this.#maxMiB));
      await rm(layerPath);
      return layer;
    });
  }

  async #copy(step: Located<Copy>, stage: Stage, origin: Origin | undefined): Promise<void> {
    const workspace = this.#workspace;
    const files = origin
      ? filesOf((await this.#stageOf(origin)).tree)
      : await listContext(this.#context, workspace);
    const [contents, scratch] = [new Contents(workspace), await workspace.newDirectory()];
    const warn = (message: string): void => this.#warn(step, message);
    const { inputs, draft } = await prepareCopy(step, {
      stage,
      files,
      contents,
      maxMiB: this.#maxMiB,
      scratch,
      workspace,
      warn,
    });
    await this.#addLayer(stage, inputs, step, async () => this.#write(await draft(), contents));
    await rm(scratch, { recursive: true });
  }

  async #makeWorkdir(stage: Stage, user: string, step?: Step): Promise<void> {
    const path = toRawPath(stage.settings.workdir);
    if (stage.tree.find(path)?.type === 'directory') return step && this.#announce(step);
    const owner = await findOwner(user, stage.tree, (message) => step && this.#warn(step, message));
    await this.#addLayer(stage, ['directory', path, owner], step, async () => {
      const draft = new Draft(await stage.tree.clone(this.#workspace), this.#workspace, owner);
      await draft.makeDirectory(path);
      return this.#write(draft.changes, new Contents(this.#workspace));
    });
  }

  /** Without a `step`, the layer is not the Dockerfile's own, so it is not announced and `noCache` spares it. */
  async #addLayer(
    stage: Stage,
    inputs: unknown,
    step: Step | undefined,
    make: () => Promise<Layer>,
  ): Promise<void> {
    const key = stage.keyOf(inputs);
    const isForced = step !== undefined && this.#options.noCache === true;
    const known = isForced ? undefined : await this.#steps.find(key);
    if (step) this.#announce(step, known ? ' (cached)' : '');
    await stage.add(known ?? (await this.#steps.record(key, await make(), isForced)));
  }

  #write(changes: readonly Change[], contents: Contents): Promise<Layer> {
    return this.#layers.write(changes, (file) => contents.read(file));
  }

  /** A container engine makes the working directory if the base lacks it, or a step has removed it. */
  async #bootable(stage: Stage): Promise<RootContents> {
    await this.#makeWorkdir(stage, 'root');
    const [tree, { config }] = [await stage.tree.clone(this.#workspace), stage.settings];
    await addConfig(tree, config, this.#workspace);
    return { tree, config, layers: stage.layers };
  }

  /** Stages are built in order, so only an image can be missing. */
  async #stageOf(origin: Origin): Promise<Stage> {
    const stage = this.#built.get(origin) ?? (await this.#load(origin as Image));
    this.#built.set(origin, stage);
    return stage;
  }

  async #load(image: Image): Promise<Stage> {
    const { name, source } = image;
    const [workspace, maxRootMiB, { cache, onProgress }] = [this.#workspace, this.#maxMiB, this.#options];
    const empty: RootContents = { tree: new Tree(), config: emptyConfig, layers: [] };
    const base = source ? await readBase(name, source, { maxRootMiB, cache, workspace, onProgress }) : empty;
    const isPlain = base.layers.length === 0 && base.tree.root.entries.size > 0;
    this.#triggers.set(image, base.triggers ?? []);
    const settings = new Settings(this.#plan.scope, base.config, base.volumes);
    const stage = await Stage.from(isPlain ? empty : base, settings, maxRootMiB, workspace);
    if (!isPlain) return stage;
    // Files that are in no layer would be copied into the top of every RUN.
    const [files, contents] = [filesOf(base.tree), new Contents(workspace)];
    const fingerprint = await contents.fingerprint(files, files.root, new Budget(maxRootMiB));
    await this.#addLayer(stage, ['base', fingerprint], undefined, async () => {
      const draft = new Draft(new Tree(), workspace);
      await draft.copy(files, { name: '', node: files.root }, '/');
      return this.#write(draft.changes, contents);
    });
    return stage;
  }

  async #within<Result>({ place }: Instruction, work: () => Promise<Result>): Promise<Result> {
    throwIfAborted(this.#workspace.signal);
    return work().catch((error: unknown) => {
      throw located(place, error);
    });
  }

  #announce(instruction: Instruction, suffix = ''): void {
    const number = `[${this.#instructions.indexOf(instruction) + 1}/${this.#instructions.length}]`;
    const text = instruction.text.replace(/\s+/g, ' ');
    const shown = text.length > maxShownLength ? `${text.slice(0, maxShownLength)}…` : text;
    this.#options.onProgress?.({ step: 'dockerfile', message: `${number} ${shown}${suffix}` });
  }

  #warn({ place }: Instruction, message: string): void {
    this.#options.onProgress?.({ step: 'dockerfile', message: `${labelOf(place)}: ${message}` });
  }
}
