// The ONBUILD instructions of a base image, which run as if they followed its FROM.
import { VmforkError } from '../../base/errors.js';
import type { Instruction } from './instructions.js';
import { parseDockerfile } from './parse.js';
import { errorAt, invalid, type Place, quoted } from './place.js';
import type { Step } from './plan.js';

/** `place` is that of the FROM, which every failure of a trigger names. */
export function readTriggers(triggers: readonly string[], place: Place): Step[] {
  try {
    const lines = triggers.flatMap((trigger) => trigger.split(/\r?\n/));
    const { instructions } = parseDockerfile({ file: 'ONBUILD', lines, hasBadBytes: false });
    if (instructions.length !== triggers.length) throw invalid('Each must be one instruction.');
    return instructions.map((each) => ({ ...toStep(each), place, text: `ONBUILD ${each.text}` }));
  } catch (error) {
    if (!(error instanceof VmforkError)) throw error;
    const message = `The base's ONBUILD triggers cannot run. ${error.message} Use a base without them.`;
    throw errorAt(place, error.code, message);
  }
}

function toStep(instruction: Instruction): Step {
  // What --from names would have had to be planned before the base was read.
  const needsStage = instruction.kind === 'copy' && instruction.from !== undefined;
  if (instruction.kind !== 'from' && instruction.kind !== 'unsupported' && !needsStage) return instruction;
  throw new VmforkError('UNSUPPORTED', `${quoted(instruction.text)} is not supported as a trigger.`);
}
