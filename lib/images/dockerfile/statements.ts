// Has a port of BuildKit's parser split a Dockerfile, and deals with the places where the port differs.
import {
  type DockerfileAst,
  type DockerfileInstruction,
  DockerfileSyntaxError,
  parseDockerfileAst,
  parseHeredoc,
} from '@e2b/dockerfile-utils';
import { errorAt, type Place, quoted } from './place.js';
import { checkEncoding, type Text } from './text.js';

export interface Heredoc {
  name: string;
  isQuoted: boolean;
  stripsTabs: boolean;
  /** As written, with any leading tabs. */
  body: string;
}

export interface Statement {
  place: Place;
  /** On one line, without the bodies of its heredocs. */
  text: string;
  /** In capitals. */
  keyword: string;
  flags: string[];
  /** A command for the shell is one argument. ENV and LABEL have three for each name: it, its value and the sign. */
  args: string[];
  isJson: boolean;
  heredocs: Heredoc[];
}

const maxStatements = 1000;
const standardSyntax = /(^|\/)docker\/dockerfile(-upstream)?([:@]|$)/;

/** The parser's messages name no remedy. */
const rewordings: readonly [RegExp, (part: string) => string][] = [
  [
    /^unknown instruction: (.*)/s,
    (word) =>
      `${quoted(word)} is not an instruction. Check its spelling, and whether the line before it should be continued.`,
  ],
  [
    /^unterminated heredoc/,
    () => 'The heredoc has no end. Add a line that holds only the word after <<, with no spaces around it.',
  ],
  [/^Only strings/, () => 'A JSON list may hold only strings. Put each item in double quotes.'],
  [/^(\w+) must have two/, (keyword) => `${keyword} has no value. Write ${keyword} name=value.`],
  [
    /^Syntax error - can't find = in "(.*)"\./s,
    (word) => `${quoted(word)} has no value. Write name=value, and quote a value with spaces.`,
  ],
  [/^only one (\w+)/, (name) => `The ${name} directive is repeated. Keep one.`],
  [
    /^invalid escape token '(.*)' does/s,
    (value) => `${quoted(value)} cannot be the escape character. Use \\ or \`.`,
  ],
];

export function readStatements(source: Text): { statements: Statement[]; escapeChar: string } {
  checkSyntaxDirective(source);
  const { instructions, escapeToken } = parse(source);
  const excess = instructions[maxStatements];
  if (excess) {
    const message = `The file has more than ${maxStatements} instructions. Join some of them.`;
    throw errorAt({ file: source.file, line: excess.startLine }, 'RESOURCE_LIMIT', message);
  }
  return { statements: instructions.map((each) => toStatement(each, source)), escapeChar: escapeToken };
}

/** Whether the text is `<<NAME` or one of its variants, and nothing else. */
export function isHeredocMarker(text: string): boolean {
  try {
    return parseHeredoc(text) !== undefined;
  } catch {
    // As in BuildKit, a name with an open quote starts no heredoc.
    return false;
  }
}

export function contentOf({ body, stripsTabs }: Heredoc): string {
  return stripsTabs ? body.replace(/(^|\n)\t+/g, '$1') : body;
}

function parse(source: Text): DockerfileAst {
  const { file, lines } = source;
  try {
    return parseDockerfileAst(`${lines.join('\n')}\n`);
  } catch (error) {
    if (!(error instanceof DockerfileSyntaxError)) throw error;
    const line = error.line ?? 1;
    // The cause may be an ONBUILD further up, whose heredoc was taken for instructions.
    readStatements({ ...source, lines: lines.slice(0, line - 1) });
    throw errorAt({ file, line }, 'INVALID_FILE', reworded(error.message.replace(/^.*?: /, '')));
  }
}

function reworded(cause: string): string {
  for (const [pattern, word] of rewordings) {
    const match = pattern.exec(cause);
    if (match) return word(match[1] ?? '');
  }
  return `The line is malformed: ${quoted(cause)}. Correct it.`;
}

function toStatement(instruction: DockerfileInstruction, source: Text): Statement {
  const { name: keyword, original, flags, args, json: isJson, startLine } = instruction;
  const place = { file: source.file, line: startLine };
  const heredocs = instruction.heredocs.map(({ name, expand, chomp, content }) => ({
    name,
    isQuoted: !expand,
    stripsTabs: chomp,
    body: content,
  }));
  checkEncoding(source, startLine - 1, original + heredocs.map(({ body }) => body).join(''));
  if (keyword === 'ONBUILD' && original.includes('<<')) {
    const message =
      'ONBUILD with a heredoc is not supported. Put its instruction after the FROM that needs it.';
    throw errorAt(place, 'UNSUPPORTED', message);
  }
  if (args.some((arg) => arg.includes('\0'))) {
    throw errorAt(place, 'INVALID_FILE', 'A JSON list may hold only strings without NUL. Remove it.');
  }
  const text = original.trim();
  const isPaths = !isJson && (keyword === 'COPY' || keyword === 'ADD');
  return { place, text, keyword, flags, args: isPaths ? pathsIn(text, args) : args, isJson, heredocs };
}

/** Docker splits paths at every ASCII space, where the port heeds quotes and splits at Unicode's spaces too. */
function pathsIn(text: string, words: readonly string[]): string[] {
  const start = words.reduceRight((end, word) => text.lastIndexOf(word, end - word.length), text.length);
  return text.slice(start).match(/[^\t\v\f\r ]+/g) ?? [];
}

/** The parser does not tell of it. Directives end at the first line that is not one. */
function checkSyntaxDirective({ file, lines }: Text): void {
  for (const [index, line] of lines.entries()) {
    const [, key, value] = /^\s*#\s*(syntax|escape|check)\s*=\s*(\S+)/i.exec(line) ?? [];
    if (key === undefined || value === undefined) return;
    if (key.toLowerCase() !== 'syntax' || standardSyntax.test(value)) continue;
    const message = `The syntax ${quoted(value)} is not supported. Use docker/dockerfile.`;
    throw errorAt({ file, line: index + 1 }, 'UNSUPPORTED', message);
  }
}
