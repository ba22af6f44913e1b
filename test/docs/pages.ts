// The manual, taken apart. It reads only the Markdown that these pages use.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('../..', import.meta.url));

export interface Block {
  page: string;
  /** The line of its opening fence. */
  line: number;
  /** As "page:line". */
  place: string;
  language: string;
  code: string;
  /** What it prints, if a `text` block follows it directly. */
  output?: string;
}

const fenced = /^( *)```(\w*)\n(.*?)^\1```$/gms;
const codeSpan = /`([^`\n]+)`/g;

export function readPage(page: string) {
  const text = readFileSync(join(root, page), 'utf8');
  const blocks: Block[] = Array.from(text.matchAll(fenced), ({ 0: all, 2: language, 3: code, index }) => {
    const line = text.slice(0, index).split('\n').length;
    const output = /^\n\n```text\n(.*?)^```$/ms.exec(text.slice(index + all.length));
    return {
      page,
      line,
      place: `${page}:${line}`,
      language,
      code,
      output: output?.index === 0 ? output[1] : undefined,
    };
  });
  const prose = text.replace(fenced, '');
  return {
    page,
    blocks,
    spans: Array.from(prose.matchAll(codeSpan), ([, span]) => span),
    links: Array.from(prose.replace(codeSpan, '').matchAll(/\]\(([^)\s]+)\)/g), ([, target]) => target),
    anchors: anchorsOf(prose),
  };
}

/** As GitHub makes them. */
function anchorsOf(prose: string): Set<string> {
  const anchors = new Set<string>();
  for (const [, heading] of prose.matchAll(/^#+ (.+)$/gm)) {
    const words = heading.replace(/\]\([^)]*\)/g, '').toLowerCase();
    const stem = words.replace(/[^\p{L}\p{N} _-]/gu, '').replaceAll(' ', '-');
    let anchor = stem;
    for (let repeat = 1; anchors.has(anchor); repeat++) anchor = `${stem}-${repeat}`;
    anchors.add(anchor);
  }
  return anchors;
}

const markdownIn = (dir: string, recursive: boolean) =>
  readdirSync(join(root, dir), { recursive, encoding: 'utf8' })
    .filter((name) => name.endsWith('.md'))
    .map((name) => join(dir, name))
    .sort();

export const pages = [
  ...markdownIn('.', false),
  ...markdownIn('python', false),
  ...markdownIn('docs', true),
].map(readPage);

/** The changelog quotes programs and commands that no longer work. */
export const currentPages = pages.filter(({ page }) => page !== 'CHANGELOG.md');

export const blocksIn = (...languages: string[]): Block[] =>
  currentPages.flatMap(({ blocks }) => blocks).filter(({ language }) => languages.includes(language));
