// Turns a template's steps into a Dockerfile. Each instruction is one line, in which a client's text is quoted.
import { posix } from 'node:path';
import type { Step } from './requests.js';
import { accountCommand, shellCommand } from './scripts.js';

/** All that a build is made from. A template that starts from another has that one's steps first. */
export interface Recipe {
  fromImage: string;
  steps: RecipeStep[];
  /** How many of the steps are the other template's. */
  inherited: number;
  startCmd?: string;
  readyCmd?: string;
}

export interface RecipeStep extends Pick<Step, 'type' | 'args'> {
  /** Set where the cache is to be skipped. It becomes an input of the RUNs from here on. */
  salt?: string;
}

export interface Defaults {
  user?: string;
  cwd?: string;
}

export interface Instruction {
  text: string;
  /** As E2B's SDKs name a step: `base`, or its number from 1. */
  step: string;
  /** For the log, on the instruction that does a step's work. */
  label?: string;
}

export interface Translation {
  text: string;
  buildArgs: Record<string, string>;
  contexts: Record<string, string>;
  /** In the order in which the builder counts them. */
  instructions: Instruction[];
  defaults: Defaults;
}

const defaultUser = 'user';
const maxPathLength = 1024;
const maxLabelLength = 200;
const account = String.raw`\w[\w.-]{0,31}`;
const ownerPattern = new RegExp(`^${account}(:${account})?$`);
const registryReference =
  /^([a-zA-Z0-9][a-zA-Z0-9.-]*(:\d+)?\/)?[a-z0-9][a-z0-9._-]*(\/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?$/;
const variable = /\$[a-z_]\w*|\$\{[a-z_]\w*(?::?[-+][^{}"'\\\r\n]{0,255})?\}/i;
const special = new RegExp(`${variable.source}|["$\\\\\\n]`, 'gi');

/** The file in the context that holds the upload of a COPY. */
export function archiveName(stepIndex: number): string {
  return `files-${stepIndex}.tar`;
}

/**
 * `localImages` gives the only paths of the host that a build can name.
 * @throws TypeError for a step that is malformed
 */
export function translate(recipe: Recipe, localImages: Readonly<Record<string, string>>): Translation {
  const { base, contexts } = baseOf(recipe.fromImage, localImages);
  const buildArgs = { VMFORK_BASE: base, VMFORK_NEWLINE: '\n' };
  const writer = new Writer();
  writer.add('FROM $VMFORK_BASE', `FROM ${recipe.fromImage}`);
  writer.setUser(defaultUser, 'Adding the account "user"');
  for (const [index, step] of recipe.steps.entries()) {
    writer.step = index < recipe.inherited ? 'base' : String(index - recipe.inherited + 1);
    try {
      writer.translate(step, index);
    } catch (error) {
      if (!(error instanceof TypeError)) throw error;
      throw new TypeError(`Step ${writer.step} (${step.type}): ${error.message}`);
    }
  }
  writer.enter(writer.user);
  const instructions = [...writer.uploads, ...writer.main];
  const text = ['ARG VMFORK_BASE', ...instructions.map((each) => each.text), ''].join('\n');
  return { text, buildArgs, contexts, instructions, defaults: { user: writer.user, cwd: writer.workdir } };
}

function baseOf(
  name: string,
  localImages: Readonly<Record<string, string>>,
): { base: string; contexts: Record<string, string> } {
  const local = [name, name.replace(/:latest$/, '')].find((each) => Object.hasOwn(localImages, each));
  if (local !== undefined) return { base: 'local', contexts: { local: localImages[local] as string } };
  // The builder takes only a name that starts with "." or "/" for a path.
  if (registryReference.test(name)) return { base: name, contexts: {} };
  throw new TypeError(
    `fromImage ${JSON.stringify(name)} is not an image's name. Write name:tag, or a name that "vmfork serve --image" was given.`,
  );
}

class Writer {
  /** A stage for each upload, so that the builder reads the archive and nothing is unpacked on the host. */
  readonly uploads: Instruction[] = [];
  readonly main: Instruction[] = [];
  step = 'base';
  user = 'root';
  workdir: string | undefined;
  /** What the Dockerfile has set so far. */
  readonly #written: Defaults = {};
  readonly #accounts = new Set(['root']);
  /** The short values, for WORKDIR and USER, whose results the gateway must know. */
  readonly #variables = new Map<string, string>();

  add(text: string, label?: string): void {
    this.main.push({ text, step: this.step, label });
  }

  translate({ type, args, salt }: RecipeStep, index: number): void {
    const [first = '', second] = args;
    const whole = `${type} ${(type === 'RUN' ? [first] : args).join(' ')}`.replace(/\s+/g, ' ').trim();
    const label = whole.length > maxLabelLength ? `${whole.slice(0, maxLabelLength)}…` : whole;
    if (salt) this.add(`ARG VMFORK_BUILD=${salt}`);
    if (type === 'COPY') this.#copy(args, index, label);
    else if (type === 'ENV') this.#setVariables(args, label);
    else if (type === 'USER') this.setUser(this.#expand(first), label);
    else if (type === 'WORKDIR') {
      this.workdir = checkPath(posix.resolve(this.#cwd, this.#expand(checkPath(first))));
      this.enter(this.user, label);
    } else {
      this.enter(second ? checkOwner(this.#expand(second)) : this.user);
      this.add(`RUN ${JSON.stringify(shellCommand(first))}`, label);
    }
  }

  setUser(user: string, label: string): void {
    const name = nameOf(checkOwner(user));
    this.user = user;
    if (this.#accounts.has(name) || /^\d+$/.test(name)) {
      this.#become(user, label);
      return;
    }
    this.#accounts.add(name);
    this.#become('0');
    this.add(`RUN ${JSON.stringify(accountCommand(name))}`, label);
  }

  /** A directory that this makes belongs to the template's user, whoever runs the next command. */
  enter(user: string, label?: string): void {
    if (label || this.#written.cwd !== this.#cwd) {
      this.#become(this.user);
      this.add(`WORKDIR ${literal(this.#cwd)}`, label);
      this.#written.cwd = this.#cwd;
    }
    this.#become(user);
  }

  #become(user: string, label?: string): void {
    if (label || this.#written.user !== user) this.add(`USER ${user}`, label);
    this.#written.user = user;
  }

  get #cwd(): string {
    const name = nameOf(this.user);
    return this.workdir ?? (name === 'root' ? '/root' : /^\d+$/.test(name) ? '/' : `/home/${name}`);
  }

  #copy([source = '', target = '', owner, mode]: readonly string[], index: number, label: string): void {
    if (mode && !/^[0-7]{1,5}$/.test(mode)) throw new TypeError('The mode must be octal, such as 0755.');
    const stage = `upload-${index}`;
    this.uploads.push(
      { text: `FROM scratch AS ${stage}`, step: this.step },
      { text: `ADD ${archiveName(index)} /`, step: this.step },
    );
    // Docker's patterns lack ** and braces, and its dir/* follows links, which the SDKs upload as links.
    // The upload holds only what matched, so its directory will do.
    const isBeyondDocker = /\*\*|\{|^([^*?[]*\/)?\*$/.test(checkPath(source));
    const from = posix.join('/', isBeyondDocker ? source.replace(/[^/]*[*?[{].*$/s, '') : source);
    const paths = [literal(from), expanding(checkPath(target))];
    const chown = owner ? checkOwner(this.#expand(owner)) : this.user;
    this.enter(this.user);
    this.add(
      `COPY --from=${stage} --chown=${chown} ${mode ? `--chmod=${mode} ` : ''}${JSON.stringify(paths)}`,
      label,
    );
  }

  #setVariables(args: readonly string[], label: string): void {
    if (args.length % 2 !== 0) throw new TypeError('A name has no value. Give names and values in turn.');
    const pairs = args.flatMap((name, at) => (at % 2 === 0 ? [[name, args[at + 1] as string] as const] : []));
    const expanded = pairs.map(([, value]) =>
      value.length > maxPathLength ? value : this.#substitute(value),
    );
    for (const [at, [name]] of pairs.entries()) {
      if (!/^[\w.-]{1,255}$/.test(name)) {
        throw new TypeError(
          `${JSON.stringify(name.slice(0, 80))} cannot name a variable. Use letters, digits and "_".`,
        );
      }
      const value = expanded[at] as string;
      if (value.length > maxPathLength) this.#variables.delete(name);
      else this.#variables.set(name, value);
    }
    if (args.some((text) => text.includes('\n'))) this.add('ARG VMFORK_NEWLINE');
    this.add(`ENV ${pairs.map(([name, value]) => `${name}=${expanding(value)}`).join(' ')}`, label);
  }

  #substitute(text: string): string {
    return text.replace(
      /\$(\w+)|\$\{(\w+)\}/g,
      (whole, bare, braced) => this.#variables.get(bare ?? braced) ?? whole,
    );
  }

  #expand(text: string): string {
    const result = this.#substitute(text);
    const [unknown] = variable.exec(result) ?? [];
    if (unknown) throw new TypeError(`No earlier step gives ${unknown} a plain value. Write the value out.`);
    return result;
  }
}

function nameOf(owner: string): string {
  return owner.split(':')[0] as string;
}

function checkOwner(owner: string): string {
  if (ownerPattern.test(owner)) return owner;
  throw new TypeError(`${JSON.stringify(owner.slice(0, 80))} is not a user. Write name, or name:group.`);
}

function checkPath(path: string): string {
  if (path !== '' && path.length <= maxPathLength && !/[\r\n]/.test(path)) return path;
  throw new TypeError(`A path must be one line of 1 to ${maxPathLength} characters.`);
}

function literal(path: string): string {
  return `"${checkPath(path).replace(/["$\\]/g, '\\$&')}"`;
}

/** The SDKs leave a Dockerfile's variables to the server. No line can hold a newline, so an ARG brings it. */
function expanding(text: string): string {
  const quote = (found: string): string =>
    found === '\n' ? `\${VMFORK_NEWLINE}` : found.length > 1 ? found : `\\${found}`;
  return `"${text.replace(special, quote)}"`;
}
