import { setImmediate } from 'node:timers/promises';
import { VmforkError } from '../../base/errors.js';

/** Firecracker's own limit. */
export const maxVmstateBytes = 10_000_000;

/** A reflected CRC. `mask` is both its first value and what the result is XORed with. */
interface Crc {
  bytes: number;
  polynomial: bigint;
  mask: bigint;
}

const crc64Jones: Crc = { bytes: 8, polynomial: 0x95ac9329ac4bc9b5n, mask: 0n };
const crc32c: Crc = { bytes: 4, polynomial: 0x82f63b78n, mask: 0xffffffffn };

const minVmstateBytes = 16;
const bytesPerTurn = 2 ** 18;

/** The content is opaque, but it ends with a checksum of the rest: CRC-64, or CRC-32C when it is simulated. */
export async function checkVmstate(vmstate: Buffer, path: string): Promise<void> {
  for (const crc of vmstate.length < minVmstateBytes ? [] : [crc64Jones, crc32c]) {
    const stored = BigInt(`0x${Buffer.from(vmstate.subarray(-crc.bytes)).reverse().toString('hex')}`);
    // A file of zeros would pass, since its checksum is zero.
    if (stored !== 0n && stored === (await compute(crc, vmstate.subarray(0, -crc.bytes)))) return;
  }
  const message =
    `${path} is not a whole vmstate: it fails Firecracker's checksum. ` +
    'Check that it is the snapshot_path file, and that it was copied completely.';
  throw new VmforkError('INVALID_FILE', message, { path });
}

/** Works on two halves of 32 bits, since BigInt is slow. */
async function compute({ polynomial, mask }: Crc, bytes: Uint8Array): Promise<bigint> {
  const table = new Uint32Array(512);
  for (let byte = 0; byte < 256; byte++) {
    let value = BigInt(byte);
    for (let bit = 0; bit < 8; bit++) value = value & 1n ? (value >> 1n) ^ polynomial : value >> 1n;
    table.set([Number(value & 0xffffffffn), Number(value >> 32n)], 2 * byte);
  }
  let low = Number(mask & 0xffffffffn);
  let high = Number(mask >> 32n);
  for (let index = 0; index < bytes.length; index++) {
    if (index % bytesPerTurn === bytesPerTurn - 1) await setImmediate();
    const entry = 2 * ((low ^ (bytes[index] as number)) & 0xff);
    low = ((low >>> 8) | (high << 24)) ^ (table[entry] as number);
    high = (high >>> 8) ^ (table[entry + 1] as number);
  }
  return ((BigInt(high >>> 0) << 32n) | BigInt(low >>> 0)) ^ mask;
}
