// Judges the history of a run with faults.

export interface History {
  /** Each Firecracker process, as its host's own store recorded it, in ms since 1970. */
  runs: { vm: string; host: string; from: number; to: number }[];
  /** What a guest held, and what it may have held, given the writes that were and were not acknowledged. */
  reads: { what: string; allowed: number[]; found: number | undefined }[];
  /** What the fleet acknowledged as stored. Each must have been read back, under the same `what`, at the end. */
  stored: string[];
}

export function violationsOf({ runs, reads, stored }: History): string[] {
  const overlaps = runs.flatMap((one, index) =>
    runs
      .slice(index + 1)
      .filter((other) => other.vm === one.vm && one.from < other.to && other.from < one.to)
      .map((other) => `${one.vm} ran on ${one.host} and ${other.host} at once`),
  );
  const wrong = reads
    .filter(({ allowed, found }) => !allowed.includes(found))
    .map(({ what, allowed, found }) => `${what} held ${found}, and not ${allowed.join(' or ')}`);
  const lost = stored.filter((what) => !reads.some((read) => read.what === what));
  return [...overlaps, ...wrong, ...lost.map((what) => `${what} was lost`)];
}
