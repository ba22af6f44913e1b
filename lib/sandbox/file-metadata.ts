import { outOfRange, wrongType } from '../base/arguments.js';

export type FileMetadata = Record<string, string>;

const prefixBytes = 'user.e2b.'.length;
/** Linux gives an attribute's name 255 bytes, and ext4 one block to all of a file's. */
const [maxKeyBytes, maxBytes] = [255 - prefixBytes, 4096];

/** It must also fit into HTTP's headers, in which E2B's SDKs send it. Gives nothing if it is empty. */
export function checkFileMetadata(metadata: Readonly<FileMetadata> = {}): FileMetadata | undefined {
  if (typeof metadata !== 'object' || metadata === null || Array.isArray(metadata)) {
    throw wrongType('metadata', 'an object of strings', metadata);
  }
  const entries = Object.entries(metadata);
  let bytes = 0;
  for (const [key, value] of entries) {
    if (!/^[\w!#$%&'*+.^`|~-]+$/.test(key) || key.length > maxKeyBytes) {
      throw outOfRange('A key of metadata', `1 to ${maxKeyBytes} characters of a header's name`, key);
    }
    if (typeof value !== 'string') throw wrongType(`metadata.${key}`, 'a string', value);
    if (!/^[ -~]*$/.test(value)) throw outOfRange(`metadata.${key}`, 'printable ASCII', value);
    bytes += prefixBytes + key.length + value.length;
  }
  if (bytes > maxBytes) throw outOfRange('The size of metadata', `at most ${maxBytes} bytes`, bytes);
  return entries.length > 0 ? Object.fromEntries(entries) : undefined;
}
