import { native } from '../base/native.js';
import type { Handle, NativeCounters } from '../base/native-types.js';

/** From reading a fault to having resolved it, in microseconds. Percentiles are upper bounds of buckets. */
export interface FaultLatency {
  p50Us: number;
  p99Us: number;
  maxUs: number;
  histogram: { upToUs: number; count: number }[];
}

export interface GuestStats extends Omit<NativeCounters, 'histogram'> {
  /** Both kinds together. */
  faults: number;
  latency: FaultLatency;
}

export function statsOf(guest: Handle<'guest'>): GuestStats {
  const { histogram, ...counters } = native().guestCounters(guest);
  const faults = counters.missingFaults + counters.writeFaults;
  return { faults, ...counters, latency: summarise(histogram) };
}

/** For memory that we do not serve. */
export function noFaults(): GuestStats {
  return {
    faults: 0,
    missingFaults: 0,
    writeFaults: 0,
    filledBytes: 0,
    sharedBytes: 0,
    replayedBytes: 0,
    discardedBytes: 0,
    preservedBytes: 0,
    dirtyBytes: 0,
    writableBytes: 0,
    captures: 0,
    latency: { p50Us: 0, p99Us: 0, maxUs: 0, histogram: [] },
  };
}

function summarise(histogram: NativeCounters['histogram']): FaultLatency {
  const total = histogram.reduce((sum, { count }) => sum + count, 0);
  const percentile = (share: number): number => {
    let seen = 0;
    for (const { upToUs, count } of histogram) {
      seen += count;
      if (seen >= share * total) return upToUs;
    }
    return 0;
  };
  return { p50Us: percentile(0.5), p99Us: percentile(0.99), maxUs: percentile(1), histogram };
}
