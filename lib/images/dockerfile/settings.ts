import { VmforkError } from '../../base/errors.js';
import type { ImageConfig } from '../image-config.js';
import { expand, maxExpandedLength } from './expand.js';
import { type Command, cut, type Setting } from './instructions.js';
import { invalid, quoted } from './place.js';

/** What all stages of a build share. */
export interface Scope {
  escapeChar: string;
  buildArgs: ReadonlyMap<string, string>;
  /** The ARGs before the first FROM, and the predefined ones. */
  globals: ReadonlyMap<string, string>;
  /** Whether the base images are unknown as yet. */
  isPartial?: boolean;
}

export const emptyConfig: ImageConfig = { env: [], workdir: '/', user: 'root' };
const defaultPath = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const defaultShell: readonly string[] = ['/bin/sh', '-c'];
const maxVolumeLength = 3072;
const proxyName = /^(http|https|ftp|all|no)_proxy$/i;

/** All of a stage except its files. */
export class Settings {
  workdir: string;
  user: string;
  readonly volumes: Set<string>;
  readonly #scope: Scope;
  readonly #env: Map<string, string>;
  /** Those that no later ENV has replaced. As in BuildKit, they hide an earlier ENV until the build ends. */
  #args = new Map<string, string>();
  readonly #commands: Pick<ImageConfig, 'entrypoint' | 'cmd' | 'shell'>;
  /** Its shell is the one that the image ends up with. */
  #healthcheck: Command;
  #hasOwnCmd = false;

  constructor(
    scope: Scope,
    { env, workdir, user, healthcheck = [], ...commands }: ImageConfig,
    volumes: Iterable<string> = [],
  ) {
    this.volumes = new Set(volumes);
    this.#scope = scope;
    this.#env = new Map(env.map(cut).map(([name, value = '']) => [name, value]));
    if (!this.#env.has('PATH')) this.#env.set('PATH', defaultPath);
    this.workdir = workdir;
    this.user = user;
    this.#commands = commands;
    this.#healthcheck = healthcheck;
  }

  get config(): ImageConfig {
    const commands = Object.entries({ ...this.#commands, healthcheck: this.argvOf(this.#healthcheck) });
    return {
      env: Array.from(this.#env, ([name, value]) => `${name}=${value}`),
      workdir: this.workdir,
      user: this.user,
      ...Object.fromEntries(commands.filter(([, argv]) => argv.length > 0)),
    };
  }

  get args(): Record<string, string> {
    return Object.fromEntries(this.#args);
  }

  /** These reach a RUN without an ARG, in both spellings, and are no input of its result. */
  get proxies(): Record<string, string> {
    const given = [...this.#scope.buildArgs].filter(([name]) => proxyName.test(name));
    const pairs = given.flatMap(([name, value]) =>
      [name.toUpperCase(), name.toLowerCase()].map((each) => [each, value] as const),
    );
    return Object.fromEntries(pairs.filter(([name]) => !this.#env.has(name)));
  }

  /** For a stage that starts from this one. */
  inherit(): Settings {
    const child = new Settings(this.#scope, this.config, this.volumes);
    child.#args = new Map(this.#args);
    child.#healthcheck = this.#healthcheck;
    return child;
  }

  expand(text: string): string {
    return expand(text, { ...this.#scope, values: this.#values });
  }

  expandHeredoc(text: string): string {
    return expand(text, { ...this.#scope, values: this.#values, escapeChar: '\\', keepsQuotes: true });
  }

  argvOf(command: Command): string[] {
    if (typeof command !== 'string') return command;
    return [...(this.#commands.shell ?? defaultShell), ...(command === '' ? [] : [command])];
  }

  apply(setting: Setting): void {
    switch (setting.kind) {
      case 'env':
        this.#setEnv(setting.pairs);
        break;
      case 'arg':
        for (const [name, fallback] of setting.pairs) this.#declare(name, fallback);
        break;
      case 'user':
        this.user = this.expand(setting.value) || 'root';
        break;
      case 'volume':
        for (const path of setting.paths) this.#addVolume(path);
        break;
      case 'cmd':
        this.#commands.cmd = this.argvOf(setting.command);
        this.#hasOwnCmd = true;
        break;
      case 'entrypoint':
        this.#commands.entrypoint = this.argvOf(setting.command);
        if (!this.#hasOwnCmd) this.#commands.cmd = [];
        break;
      case 'shell':
        this.#commands.shell = setting.command;
        break;
      case 'healthcheck':
        this.#healthcheck = setting.command;
        break;
    }
  }

  get #values(): Pick<ReadonlyMap<string, string>, 'get'> {
    return { get: (name) => this.#args.get(name) ?? this.#env.get(name) };
  }

  /** Every value sees the variables as they were before the instruction. */
  #setEnv(pairs: readonly [string, string][]): void {
    let added = 0;
    const expanded = pairs.map(([rawName, rawValue]) => {
      const [name, value] = [this.expand(rawName), this.expand(rawValue)];
      if (!this.#scope.isPartial && !/^[^=]+$/.test(name)) {
        throw invalid(`${quoted(rawName)} gives no name for a variable. Write ENV name=value.`);
      }
      added += name.length + value.length;
      checkTotal(added);
      return [name, value] as const;
    });
    for (const [name, value] of expanded) {
      this.#env.set(name, value);
      this.#args.delete(name);
    }
    checkTotal(lengthOf(this.#env));
  }

  #addVolume(word: string): void {
    const path = this.expand(word);
    if (path === '' && !(this.#scope.isPartial && word.includes('$'))) {
      throw invalid(`${quoted(word)} gives no path for a VOLUME. Name a directory.`);
    }
    if (path.length > maxVolumeLength) throw invalid(`${quoted(path)} is too long for a VOLUME. Shorten it.`);
    this.volumes.add(path);
  }

  #declare(name: string, fallback: string | undefined): void {
    const { buildArgs, globals } = this.#scope;
    const value = buildArgs.get(name) ?? (fallback === undefined ? globals.get(name) : this.expand(fallback));
    if (value !== undefined) this.#args.set(name, value);
    checkTotal(lengthOf(this.#args));
  }
}

const maxVariables = 2000;

function lengthOf(variables: ReadonlyMap<string, string>): number {
  if (variables.size > maxVariables) {
    throw new VmforkError(
      'RESOURCE_LIMIT',
      `The stage has over ${maxVariables} variables. Put them in a file.`,
    );
  }
  let length = 0;
  for (const [name, value] of variables) length += name.length + value.length;
  return length;
}

function checkTotal(length: number): void {
  if (length <= maxExpandedLength) return;
  throw new VmforkError('RESOURCE_LIMIT', 'The variables take more than 1 MiB. Put their data in a file.');
}
