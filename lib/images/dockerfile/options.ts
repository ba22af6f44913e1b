import { checkBoolean, checkText, wrongType } from '../../base/arguments.js';

export interface DockerfileOptions {
  /** What COPY and ADD read. Default: the Dockerfile's directory. */
  context?: string;
  /** Sources for names in FROM and --from, as Docker's --build-context. Unlike a path in the file, they may lie anywhere. */
  contexts?: Record<string, string>;
  /** Values for ARG. */
  buildArgs?: Record<string, string>;
  /** The stage to build. Default: the last. */
  target?: string;
  /** Runs every step again, and replaces what the cache has for it. */
  noCache?: boolean;
}

export const dockerfileOptionNames = ['context', 'contexts', 'buildArgs', 'target', 'noCache'] as const;

export function checkDockerfileOptions(options: DockerfileOptions): void {
  const { context, contexts, buildArgs, target, noCache } = options;
  if (context !== undefined) checkText('context', context);
  if (target !== undefined) checkText('target', target);
  if (noCache !== undefined) checkBoolean('noCache', noCache);
  for (const [name, source] of entriesOf('contexts', contexts)) {
    if (name === '' || name === 'scratch')
      throw wrongType('A name in contexts', 'that of an image or a stage', name);
    checkText(`contexts.${name}`, source);
  }
  for (const [name, value] of entriesOf('buildArgs', buildArgs)) {
    if (!/^[^=\0]+$/.test(name)) throw wrongType('A name in buildArgs', 'text without = or NUL', name);
    if (typeof value !== 'string' || value.includes('\0')) {
      throw wrongType(`buildArgs.${name}`, 'a string without NUL characters', value);
    }
  }
}

function entriesOf(name: string, record: Record<string, string> = {}): [string, string][] {
  if (Object.prototype.toString.call(record) === '[object Object]') return Object.entries(record);
  throw wrongType(name, 'an object of strings', record);
}

/** For a source that is not a Dockerfile. */
export function refuseDockerfileOptions(options: DockerfileOptions, from: string): void {
  const given = dockerfileOptionNames.find((name) => options[name] !== undefined);
  if (given)
    throw new TypeError(`${given} has no effect, because ${from} is not a Dockerfile. Leave it out.`);
}
