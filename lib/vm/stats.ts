import type { GuestStats } from '../memory/index.js';

export function noFaults(): GuestStats {
  return {
    faults: 0,
    missingFaults: 0,
    writeFaults: 0,
    filledBytes: 0,
    replayedBytes: 0,
    discardedBytes: 0,
    preservedBytes: 0,
    dirtyBytes: 0,
    writableBytes: 0,
    captures: 0,
    latency: { p50Us: 0, p99Us: 0, maxUs: 0, histogram: [] },
  };
}
