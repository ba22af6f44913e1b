// What each statement asks for, before any variable is known.
import { at, invalid, type Place, quoted } from './place.js';
import { contentOf, type Heredoc, isHeredocMarker, type Statement } from './statements.js';

/** Text for the shell, or a program with its arguments. */
export type Command = string | string[];

export interface From {
  kind: 'from';
  base: string;
  name: string | undefined;
  platform: string | undefined;
}

export interface Run {
  kind: 'run';
  command: Command;
  /** Whether the command is the text of a file that starts with `#!`. */
  isScript: boolean;
}

export interface Copy {
  kind: 'copy';
  sources: string[];
  heredocs: Heredoc[];
  destination: string;
  from: string | undefined;
  chown: string;
  chmod: string;
  link: boolean;
  unpacks: boolean;
}

export type Setting =
  | { kind: 'env'; pairs: [name: string, value: string][] }
  | { kind: 'arg'; pairs: [name: string, value: string | undefined][] }
  | { kind: 'user'; value: string }
  | { kind: 'cmd' | 'entrypoint' | 'healthcheck'; command: Command }
  | { kind: 'shell'; command: string[] }
  | { kind: 'volume'; paths: string[] }
  | { kind: 'ignored' };

type Meaning =
  | From
  | Run
  | Copy
  | Setting
  | { kind: 'workdir'; value: string }
  /** Docker takes it, so it is refused only in a stage that is built. */
  | { kind: 'unsupported'; message: string };

export type Located<Part> = Part & { place: Place; text: string };
export type Instruction = Located<Meaning>;

const knownFlags: Readonly<Record<string, readonly string[]>> = {
  FROM: ['platform'],
  RUN: ['mount', 'network', 'security', 'device'],
  COPY: ['from', 'chown', 'chmod', 'link', 'exclude', 'parents'],
  ADD: ['chown', 'chmod', 'link', 'unpack', 'exclude', 'checksum', 'keep-git-dir'],
  HEALTHCHECK: ['interval', 'timeout', 'start-period', 'start-interval', 'retries'],
};
const switches: readonly string[] = ['link', 'unpack', 'parents', 'keep-git-dir'];
const defaultFlags: readonly string[] = ['--network=default', '--security=sandbox', '--parents=false'];
const remedies: Readonly<Record<string, string>> = {
  mount: 'Remove it, and COPY what the step needs.',
  network: "Remove it: the build's network option holds for every step.",
  security: 'Remove it: each step has a kernel of its own.',
  device: 'Remove it.',
  exclude: 'List the files in .dockerignore.',
  parents: 'Write a COPY for each directory.',
  checksum: 'Download the file in a RUN.',
  'keep-git-dir': 'Clone the repository in a RUN.',
};

export function toInstruction(statement: Statement): Instruction {
  const { place, text, keyword } = statement;
  return at(place, () => {
    const meaning = meaningOf(statement);
    for (const flag of statement.flags) {
      const remedy = defaultFlags.includes(flag) ? undefined : remedies[cut(flag.slice(2))[0]];
      if (remedy)
        return {
          place,
          text,
          kind: 'unsupported',
          message: `${keyword} ${flag} is not supported. ${remedy}`,
        };
    }
    return { ...meaning, place, text };
  });
}

function meaningOf(statement: Statement): Meaning {
  const { keyword, args, isJson } = statement;
  const flags = flagsOf(statement);
  const required = (): [string, ...string[]] => {
    if (args.length === 0) throw invalid(`${keyword} has no argument. Give it one, or remove the line.`);
    return args as [string, ...string[]];
  };
  switch (keyword) {
    case 'FROM':
      return toFrom(args, flags.get('platform'));
    case 'RUN':
      return toRun(commandOf(required(), isJson), statement.heredocs);
    case 'COPY':
    case 'ADD':
      return toCopy(statement, flags);
    case 'ENV':
      return { kind: 'env', pairs: pairsOf(required()) };
    case 'ARG':
      return { kind: 'arg', pairs: required().map(namedValue) };
    case 'USER':
      return { kind: 'user', value: required()[0] };
    case 'WORKDIR':
      return { kind: 'workdir', value: required()[0] };
    case 'CMD':
      return { kind: 'cmd', command: commandOf(args, isJson) };
    case 'ENTRYPOINT':
      return { kind: 'entrypoint', command: commandOf(args, isJson) };
    case 'HEALTHCHECK':
      return { kind: 'healthcheck', command: healthCommand(statement) };
    case 'SHELL':
      if (isJson && args.length > 0) return { kind: 'shell', command: args };
      throw invalid('SHELL needs a JSON list. Write it as SHELL ["/bin/bash", "-c"].');
    case 'VOLUME':
      return { kind: 'volume', paths: required() };
    case 'LABEL':
      pairsOf(required());
      return { kind: 'ignored' };
    case 'EXPOSE':
    case 'MAINTAINER':
    case 'STOPSIGNAL':
      required();
      return { kind: 'ignored' };
    case 'ONBUILD':
      return {
        kind: 'unsupported',
        message: 'ONBUILD is not supported. Put its instruction after the FROM that needs it.',
      };
    default:
      return { kind: 'unsupported', message: `${keyword} is not supported. Remove the line.` };
  }
}

function flagsOf({ keyword, flags }: Statement): Map<string, string> {
  const known = knownFlags[keyword] ?? [];
  const found = new Map<string, string>();
  for (const flag of flags) {
    const [name, value] = cut(flag.slice(2));
    if (!known.includes(name))
      throw invalid(`${quoted(flag)} is not a flag of ${quoted(keyword)}. Correct or remove it.`);
    if (found.has(name) && !remedies[name]) throw invalid(`--${name} is repeated. Keep one.`);
    if (switches.includes(name)) {
      if (!/^(true|false)$/i.test(value ?? 'true'))
        throw invalid(`${quoted(flag)} is malformed. Use true or false.`);
      found.set(name, value?.toLowerCase() ?? 'true');
    } else if (value === undefined) throw invalid(`--${name} has no value. Write --${name}=value.`);
    else found.set(name, value);
  }
  return found;
}

function toFrom([base, as, name, ...more]: string[], platform: string | undefined): From {
  if (base === undefined || more.length > 0 || (as !== undefined && (!name || as.toUpperCase() !== 'AS'))) {
    throw invalid('FROM is malformed. Write FROM image, or FROM image AS name, with no comment after it.');
  }
  if (name !== undefined && !/^[a-z][\w.-]*$/i.test(name)) {
    throw invalid(
      `${quoted(name)} cannot name a stage. Use a letter, and then letters, digits, "_", "." or "-".`,
    );
  }
  return { kind: 'from', base, name: name?.toLowerCase(), platform };
}

function toRun(command: Command, heredocs: readonly Heredoc[]): Run {
  const [first] = heredocs;
  if (!first || typeof command !== 'string') return { kind: 'run', command, isScript: false };
  if (isHeredocMarker(command)) {
    const script = contentOf(first);
    return { kind: 'run', command: script, isScript: script.startsWith('#!') };
  }
  const bodies = heredocs.map(({ body, name }) => `\n${body}${name}`).join('');
  return { kind: 'run', command: command + bodies, isScript: false };
}

function toCopy({ keyword, args, heredocs }: Statement, flags: ReadonlyMap<string, string>): Copy {
  const [paths, destination] = [args.slice(0, -1), args.at(-1)];
  if (destination === undefined || paths.length === 0 || isHeredocMarker(destination)) {
    throw invalid(`${keyword} lacks a source or a destination. Write ${keyword} source destination.`);
  }
  return {
    kind: 'copy',
    sources: heredocs.length > 0 ? paths.filter((path) => !isHeredocMarker(path)) : paths,
    heredocs,
    destination,
    from: flags.get('from') || undefined,
    chown: flags.get('chown') ?? '',
    chmod: flags.get('chmod') ?? '',
    link: flags.get('link') === 'true',
    unpacks: keyword === 'ADD' && flags.get('unpack') !== 'false',
  };
}

function commandOf(args: string[], isJson: boolean): Command {
  return isJson ? args : (args[0] ?? '');
}

function healthCommand({ args: [type = '', ...rest], isJson }: Statement): Command {
  const command = commandOf(rest, isJson);
  if (type.toUpperCase() === 'NONE' && command === '') return [];
  if (type.toUpperCase() === 'CMD' && command.length > 0) return command;
  throw invalid('HEALTHCHECK is malformed. Write HEALTHCHECK CMD command, or HEALTHCHECK NONE.');
}

function pairsOf(triples: readonly string[]): [string, string][] {
  return Array.from({ length: triples.length / 3 }, (_, index) => {
    const [name, value = ''] = triples.slice(index * 3, index * 3 + 2);
    if (!name) throw unnamed(`=${value}`);
    return [name, value];
  });
}

function unnamed(word: string): Error {
  return invalid(`${quoted(word)} has no name. Write name=value, without spaces.`);
}

function namedValue(word: string): [string, string | undefined] {
  if (word.startsWith('=')) throw unnamed(word);
  return cut(word);
}

/** At the first equals sign. */
export function cut(text: string): [name: string, value: string | undefined] {
  const sign = text.indexOf('=');
  return sign < 0 ? [text, undefined] : [text.slice(0, sign), text.slice(sign + 1)];
}
