import { checkBoolean, checkOptions, wrongType } from '../../base/arguments.js';
import type { WaitOptions } from '../../base/waiting.js';
import type { Snapshot } from '../snapshot.js';
import { checkName } from '../values.js';

export interface PushProgress {
  uploadedBytes: number;
  /** Of what the bucket lacks. */
  totalBytes: number;
}

export interface PushOptions extends WaitOptions {
  /** Default: the name that it has here, or else its id. */
  name?: string;
  /** Takes the name over from another snapshot in the bucket. */
  replace?: boolean;
  /**
   * Gets a copy of the snapshot to start and use as it will be used. The pages that this touches are stored
   * together, and fetched first by every start. Default: the VM runs for a moment, with its network closed.
   */
  rehearse?: false | ((snapshot: Snapshot) => Promise<unknown>);
  onProgress?: (progress: PushProgress) => void;
}

export interface Pushed {
  id: string;
  name: string;
  uploadedBytes: number;
}

export function checkPushOptions(options: PushOptions): PushOptions {
  const {
    name,
    replace = false,
    rehearse,
    onProgress,
  } = checkOptions('options', options, ['name', 'replace', 'rehearse', 'onProgress', 'signal']);
  if (name !== undefined) checkName(name);
  checkBoolean('replace', replace);
  if (rehearse !== undefined && rehearse !== false && typeof rehearse !== 'function') {
    throw wrongType('rehearse', 'a function or false', rehearse);
  }
  if (onProgress !== undefined && typeof onProgress !== 'function')
    throw wrongType('onProgress', 'a function', onProgress);
  return options;
}
