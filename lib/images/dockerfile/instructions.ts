// What each statement asks for, before any variable is known.
import { at, invalid, type Place, quoted } from './place.js';
import { contentOf, type Heredoc, heredocMarker, type Statement } from './statements.js';
import { fieldsOf, jsonList, splitFirst, wordsOf } from './words.js';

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

export function toInstruction(statement: Statement, escapeChar: string): Instruction {
  const { place, text, keyword } = statement;
  return at(place, () => {
    const meaning = meaningOf(statement, escapeChar);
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

function meaningOf(statement: Statement, escapeChar: string): Meaning {
  const { keyword, rest } = statement;
  const flags = flagsOf(statement);
  const required = (): string => {
    if (rest === '') throw invalid(`${keyword} has no argument. Give it one, or remove the line.`);
    return rest;
  };
  switch (keyword) {
    case 'FROM':
      return toFrom(rest, flags.get('platform'));
    case 'RUN':
      return toRun(required(), statement.heredocs);
    case 'COPY':
    case 'ADD':
      return toCopy(statement, flags);
    case 'ENV':
      return { kind: 'env', pairs: pairsOf(keyword, required(), escapeChar) };
    case 'ARG':
      return {
        kind: 'arg',
        pairs: Array.from(wordsOf(required(), escapeChar), ({ raw }) => namedValue(raw)),
      };
    case 'USER':
      return { kind: 'user', value: required() };
    case 'WORKDIR':
      return { kind: 'workdir', value: required() };
    case 'CMD':
      return { kind: 'cmd', command: commandOf(rest) };
    case 'ENTRYPOINT':
      return { kind: 'entrypoint', command: commandOf(rest) };
    case 'HEALTHCHECK':
      return { kind: 'healthcheck', command: healthCommand(rest) };
    case 'SHELL': {
      const command = jsonList(rest);
      if (!command?.length) throw invalid('SHELL needs a JSON list. Write it as SHELL ["/bin/bash", "-c"].');
      return { kind: 'shell', command };
    }
    case 'LABEL':
      pairsOf(keyword, required(), escapeChar);
      return { kind: 'ignored' };
    case 'EXPOSE':
    case 'MAINTAINER':
    case 'STOPSIGNAL':
    case 'VOLUME':
      required();
      return { kind: 'ignored' };
    case 'ONBUILD':
      return {
        kind: 'unsupported',
        message: 'ONBUILD is not supported. Put its instruction after the FROM that needs it.',
      };
    default:
      throw invalid(
        `${quoted(splitFirst(statement.text)[0])} is not an instruction. Check its spelling, and whether the line before it should end in ${escapeChar}.`,
      );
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

function toFrom(rest: string, platform: string | undefined): From {
  const [base, as, name, ...more] = fieldsOf(rest);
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

function toRun(rest: string, heredocs: readonly Heredoc[]): Run {
  const [first] = heredocs;
  if (first && heredocMarker(rest)) {
    const command = contentOf(first);
    return { kind: 'run', command, isScript: command.startsWith('#!') };
  }
  const command = commandOf(rest + heredocs.map(({ body, name }) => `\n${body}${name}`).join(''));
  if (command.length === 0) throw invalid('RUN has an empty list. Name a program in it.');
  return { kind: 'run', command, isScript: false };
}

function toCopy({ keyword, rest, heredocs }: Statement, flags: ReadonlyMap<string, string>): Copy {
  const paths = jsonList(rest) ?? fieldsOf(rest);
  const destination = paths.pop();
  if (destination === undefined || paths.length === 0 || heredocMarker(destination)) {
    throw invalid(`${keyword} lacks a source or a destination. Write ${keyword} source destination.`);
  }
  return {
    kind: 'copy',
    sources: heredocs.length > 0 ? paths.filter((path) => !heredocMarker(path)) : paths,
    heredocs,
    destination,
    from: flags.get('from') || undefined,
    chown: flags.get('chown') ?? '',
    chmod: flags.get('chmod') ?? '',
    link: flags.get('link') === 'true',
    unpacks: keyword === 'ADD' && flags.get('unpack') !== 'false',
  };
}

function commandOf(rest: string): Command {
  return jsonList(rest) ?? rest;
}

function healthCommand(rest: string): Command {
  const [type, tail] = splitFirst(rest);
  const command = commandOf(tail);
  if (type.toUpperCase() === 'NONE' && tail === '') return [];
  if (type.toUpperCase() === 'CMD' && command.length > 0) return command;
  throw invalid('HEALTHCHECK is malformed. Write HEALTHCHECK CMD command, or HEALTHCHECK NONE.');
}

function pairsOf(keyword: string, rest: string, escapeChar: string): [string, string][] {
  const words = Array.from(wordsOf(rest, escapeChar), ({ raw }) => raw);
  const legacy = splitFirst(rest);
  if (!words[0]?.includes('=') && legacy[1] !== '') return [legacy];
  return words.map((word) => {
    const [name, value] = namedValue(word);
    if (value !== undefined) return [name, value];
    throw invalid(
      `${quoted(word)} has no value. Write ${keyword} name=value, and quote a value with spaces.`,
    );
  });
}

function namedValue(word: string): [string, string | undefined] {
  if (word.startsWith('=')) throw invalid(`${quoted(word)} has no name. Write name=value, without spaces.`);
  return cut(word);
}

/** At the first equals sign. */
export function cut(text: string): [name: string, value: string | undefined] {
  const sign = text.indexOf('=');
  return sign < 0 ? [text, undefined] : [text.slice(0, sign), text.slice(sign + 1)];
}
