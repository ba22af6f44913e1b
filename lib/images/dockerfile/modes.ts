import { invalid, quoted } from './place.js';

export interface Chmod {
  apply(mode: number, isDirectory: boolean): number;
  /** Only a mode in octal also holds for the directories that lead to the destination. */
  forParents?: number;
}

const classBits: Readonly<Record<string, number>> = { u: 0o4700, g: 0o2070, o: 0o7, a: 0o6777 };
const permissionBits: Readonly<Record<string, number>> = {
  r: 0o444,
  w: 0o222,
  x: 0o111,
  s: 0o6000,
  t: 0o1000,
};
const shifts: Readonly<Record<string, number>> = { u: 6, g: 3, o: 0 };
const clausePattern = /^[ugoa]*([-+=]([ugo]|[rwxXst]*))+$/;

/** The value of --chmod, in octal or as chmod(1) takes it with no umask. */
export function parseChmod(text: string): Chmod {
  if (text === '') return { apply: (mode) => mode };
  const octal = /^[0-7]+$/.test(text) ? Number.parseInt(text, 8) : undefined;
  if (octal !== undefined && octal <= 0o7777) return { apply: () => octal, forParents: octal & 0o777 };
  const clauses = text.split(',');
  if (text.length > 100 || !clauses.every((clause) => clausePattern.test(clause))) {
    throw invalid(`${quoted(text)} is not a mode. Write --chmod=755, or --chmod=u+x,go-w.`);
  }
  const apply = (mode: number, isDirectory: boolean): number => {
    const isExecutable = isDirectory || (mode & 0o111) !== 0;
    return clauses.reduce((now, clause) => applyClause(now, clause, isExecutable), mode);
  };
  return { apply };
}

/** As on BSD, X goes by the mode before the first clause, and only a "t" touches the sticky bit. */
function applyClause(mode: number, clause: string, isExecutable: boolean): number {
  const classes = clause.slice(0, clause.search(/[-+=]/));
  const own = [...(classes || 'a')].reduce((bits, letter) => bits | (classBits[letter] as number), 0);
  for (const [, operator, letters = ''] of clause.matchAll(/([-+=])(\w*)/g)) {
    const bitsOf = (letter: string): number => {
      if (letter === 'X') return isExecutable || operator === '-' ? 0o111 : 0;
      return permissionBits[letter] ?? ((mode >> (shifts[letter] as number)) & 7) * 0o111;
    };
    const mask = own | (letters.includes('t') && own !== classBits.o ? 0o1000 : 0);
    const bits = [...letters].reduce((sum, letter) => sum | bitsOf(letter), 0) & mask;
    const cleared = operator === '=' ? mask & (letters in shifts ? 0o777 : 0o7777) : 0;
    mode = operator === '-' ? mode & ~bits : (mode & ~cleared) | bits;
  }
  return mode;
}
