import { runInNewContext } from 'node:vm';
import { VmforkError } from '../../base/errors.js';
import { type Instruction, toInstruction } from './instructions.js';
import { readStatements } from './statements.js';
import type { Text } from './text.js';

export interface Parsed {
  instructions: Instruction[];
  escapeChar: string;
}

/** Crafted text can keep the parser busy for hours, and only node:vm can interrupt code that never yields. */
export function parseDockerfile(text: Text, timeoutMs = 5000): Parsed {
  const parse = (): Parsed => {
    const { statements, escapeChar } = readStatements(text);
    return { instructions: statements.map(toInstruction), escapeChar };
  };
  try {
    return runInNewContext('parse()', { parse }, { timeout: timeoutMs });
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ERR_SCRIPT_EXECUTION_TIMEOUT') throw error;
    const message = `${text.file} takes over ${timeoutMs} ms to parse. Shorten its longest instructions.`;
    throw new VmforkError('RESOURCE_LIMIT', message, { timeoutMs });
  }
}
