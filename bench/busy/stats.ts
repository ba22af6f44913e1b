import type { Host } from 'vmfork';

interface Stats {
  pool: { hits: number };
  drains: { peakSetAsideBytes: number; budgetBytes: number };
}

// until the core lands: then delete this file, and call host.stats().
export function statsOf(host: Host): Promise<Stats> {
  return (host as unknown as { stats(): Promise<Stats> }).stats();
}
