// A file's time is a number of seconds, whose fraction is good to the microsecond.

/** What ext4 can hold: 1901 to 2446. */
const [earliest, latest] = [-(2 ** 31), 3 * 2 ** 32 + 2 ** 31 - 1];

/** Drops the last three digits. Rounding could carry a time into the next second, which Python's caches notice. */
export function fromNanoseconds(nanoseconds: bigint): number {
  const fraction = ((nanoseconds % 1_000_000_000n) + 1_000_000_000n) % 1_000_000_000n;
  return withinRange(Number((nanoseconds - fraction) / 1_000_000_000n) + Number(fraction / 1000n) / 1e6);
}

/** Reads a pax record, such as "1580608922.25". */
export function parseTime(text: string): number | undefined {
  const [, whole, fraction = ''] = /^(-?\d{1,30})(?:\.(\d*))?$/.exec(text) ?? [];
  return whole === undefined
    ? undefined
    : fromNanoseconds(BigInt(whole + fraction.padEnd(9, '0').slice(0, 9)));
}

/** An inode has 32 signed bits of seconds, and a second word with the nanoseconds and two more bits. */
export function toInodeTime(time: number): [low: number, extra: number] {
  const seconds = Math.floor(withinRange(time));
  const microseconds = Math.min(Math.round((withinRange(time) - seconds) * 1e6), 999_999);
  const low = seconds | 0;
  return [low, microseconds * 4000 + (seconds - low) / 2 ** 32];
}

function withinRange(time: number): number {
  return Math.min(Math.max(time, earliest), latest);
}
