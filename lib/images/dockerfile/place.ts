import { toVmforkError, VmforkError, type VmforkErrorCode } from '../../base/errors.js';

/** Where an instruction starts. */
export interface Place {
  /** The file's name, without its directory. */
  file: string;
  line: number;
}

export function labelOf({ file, line }: Place): string {
  return `${file}:${line}`;
}

export function invalid(message: string): VmforkError {
  return new VmforkError('INVALID_FILE', message);
}

/** Text from the file, short enough for a message. */
export function quoted(text: string): string {
  return JSON.stringify(text.length > 80 ? `${text.slice(0, 80)}…` : text);
}

export function errorAt(place: Place, code: VmforkErrorCode, message: string, facts = {}): VmforkError {
  return new VmforkError(code, `${labelOf(place)}: ${message}`, { ...facts, line: place.line });
}

/** Gives a failure the line that led to it. */
export function located(place: Place, error: unknown): Error {
  const known = toVmforkError(error);
  if (!(known instanceof VmforkError) || known.code === 'ABORTED' || 'line' in known) return known;
  const { name: _name, ...facts } = { ...known };
  return errorAt(place, known.code, known.message, { ...facts, cause: known.cause });
}

export function at<Result>(place: Place, work: () => Result): Result {
  try {
    return work();
  } catch (error) {
    throw located(place, error);
  }
}
