// Joins a Dockerfile's lines into statements. npm's parsers disagree with BuildKit about where a heredoc starts
// and ends, which would silently make an instruction of a script's line, or the reverse.
import { at, errorAt, type Place, quoted } from './place.js';
import { checkEncoding, type Text } from './text.js';
import { jsonList, splitFirst, wordsOf } from './words.js';

export interface HeredocMarker {
  name: string;
  isQuoted: boolean;
  stripsTabs: boolean;
}

export interface Heredoc extends HeredocMarker {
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
  rest: string;
  heredocs: Heredoc[];
}

const maxStatements = 1000;
const standardSyntax = /(^|\/)docker\/dockerfile(-upstream)?([:@]|$)/;

export function readStatements(source: Text): { statements: Statement[]; escapeChar: string } {
  const { file, lines } = source;
  const escapeChar = readDirectives(source);
  const continuation = new RegExp(`(?<!\\${escapeChar})\\${escapeChar}[ \\t]*$`);
  const statements: Statement[] = [];
  let next = 0;

  const take = (): string => {
    checkEncoding(source, next);
    return lines[next++] as string;
  };
  const hasMore = (): boolean => {
    while (next < lines.length && /^\s*(#|$)/.test(lines[next] as string)) next++;
    return next < lines.length;
  };
  const takeHeredoc = (marker: HeredocMarker, place: Place): Heredoc => {
    for (let body = ''; next < lines.length; ) {
      const line = take();
      if ((marker.stripsTabs ? line.replace(/^\t+/, '') : line) === marker.name) return { ...marker, body };
      body += `${line}\n`;
    }
    const message = `The heredoc has no end. Add a line that holds only ${quoted(marker.name)}, with no spaces around it.`;
    throw errorAt(place, 'INVALID_FILE', message);
  };

  while (hasMore()) {
    const place = { file, line: next + 1 };
    let text = '';
    for (let goesOn = true; goesOn && hasMore(); ) {
      const line = take();
      goesOn = continuation.test(line);
      text += line.replace(continuation, '');
    }
    const parts = splitStatement(text.trim(), escapeChar);
    const mayHaveHeredocs =
      /^(RUN|COPY|ADD|ONBUILD)$/.test(parts.keyword) && !at(place, () => jsonList(parts.rest));
    const heredocs = mayHaveHeredocs ? markersIn(text).map((marker) => takeHeredoc(marker, place)) : [];
    if (statements.push({ ...parts, place, heredocs }) > maxStatements) {
      const message = `The file has more than ${maxStatements} instructions. Join some of them.`;
      throw errorAt(place, 'RESOURCE_LIMIT', message);
    }
  }
  return { statements, escapeChar };
}

/** If the text is `<<NAME` or one of its variants, and nothing else. */
export function heredocMarker(text: string): HeredocMarker | undefined {
  const [, dash, rest = ''] = /^\d*<<(-?)([^<]*)$/.exec(text) ?? [];
  const [word, another] = wordsOf(rest, '\\');
  if (!word?.plain || another) return undefined;
  return { name: word.plain, isQuoted: word.hasQuotes, stripsTabs: dash === '-' };
}

export function contentOf({ body, stripsTabs }: Heredoc): string {
  return stripsTabs ? body.replace(/(^|\n)\t+/g, '$1') : body;
}

function markersIn(text: string): HeredocMarker[] {
  const words = text.includes('<<') ? [...wordsOf(text, '\\')] : [];
  if (words.at(-1)?.isOpen) return [];
  return words.flatMap(
    ({ raw }, index) =>
      heredocMarker(/^\d*<<$/.test(raw) ? `${raw} ${words[index + 1]?.raw ?? ''}` : raw) ?? [],
  );
}

function splitStatement(text: string, escapeChar: string): Omit<Statement, 'place' | 'heredocs'> {
  const [keyword, tail] = splitFirst(text);
  const flags: string[] = [];
  let restStart = 0;
  for (const { raw, plain, start } of wordsOf(tail, escapeChar)) {
    if (!raw.startsWith('--')) break;
    restStart = start + raw.length;
    if (plain === '--') break;
    flags.push(plain);
  }
  return { text, keyword: keyword.toUpperCase(), flags, rest: tail.slice(restStart).trim() };
}

/** Gives the escape character. Directives end at the first line that is not one. */
function readDirectives({ file, lines }: Text): string {
  const found = new Map<string, string>();
  for (const [index, line] of lines.entries()) {
    const [, key, value] = /^#\s*(syntax|escape|check)\s*=\s*(\S.*)$/is.exec(line.trim()) ?? [];
    if (key === undefined || value === undefined) break;
    const [name, place] = [key.toLowerCase(), { file, line: index + 1 }];
    if (found.has(name)) throw errorAt(place, 'INVALID_FILE', `The ${name} directive is repeated. Keep one.`);
    if (name === 'escape' && value !== '\\' && value !== '`') {
      throw errorAt(place, 'INVALID_FILE', `${quoted(value)} cannot be the escape character. Use \\ or \`.`);
    }
    if (name === 'syntax' && !standardSyntax.test(splitFirst(value)[0])) {
      throw errorAt(
        place,
        'UNSUPPORTED',
        `The syntax ${quoted(value)} is not supported. Use docker/dockerfile.`,
      );
    }
    found.set(name, value);
  }
  return found.get('escape') ?? '\\';
}
