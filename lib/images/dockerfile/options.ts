import { checkBoolean, checkText, wrongType } from '../../base/arguments.js';

export interface DockerfileOptions {
  /** What COPY and ADD read. Default: the Dockerfile's directory. */
  context?: string;
  /** Values for ARG. */
  buildArgs?: Record<string, string>;
  /** The stage to build. Default: the last. */
  target?: string;
  /** Runs every step again, and replaces what the cache has for it. */
  noCache?: boolean;
}

export const dockerfileOptionNames = ['context', 'buildArgs', 'target', 'noCache'] as const;

export function checkDockerfileOptions({ context, buildArgs, target, noCache }: DockerfileOptions): void {
  if (context !== undefined) checkText('context', context);
  if (target !== undefined) checkText('target', target);
  if (noCache !== undefined) checkBoolean('noCache', noCache);
  if (buildArgs === undefined) return;
  if (Object.prototype.toString.call(buildArgs) !== '[object Object]') {
    throw wrongType('buildArgs', 'an object of strings', buildArgs);
  }
  for (const [name, value] of Object.entries(buildArgs)) {
    if (!/^[^=\0]+$/.test(name)) throw wrongType('A name in buildArgs', 'text without = or NUL', name);
    if (typeof value !== 'string' || value.includes('\0')) {
      throw wrongType(`buildArgs.${name}`, 'a string without NUL characters', value);
    }
  }
}

/** For a source that is not a Dockerfile. */
export function refuseDockerfileOptions(options: DockerfileOptions, from: string): void {
  const given = dockerfileOptionNames.find((name) => options[name] !== undefined);
  if (given)
    throw new TypeError(`${given} has no effect, because ${from} is not a Dockerfile. Leave it out.`);
}
