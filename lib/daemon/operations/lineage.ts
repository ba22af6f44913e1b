import type { Lineage, LineageFilter } from '../../index.js';
import type { Call, Operations } from './call.js';

const defaultLimit = 10_000;

export const lineage: Operations<'findRecords' | 'getRecord' | 'updateRecord' | 'ancestors' | 'descendants'> =
  {
    findRecords: async (call, filter) =>
      (await upToDate(call)).find({ limit: defaultLimit, ...filter } as LineageFilter, {
        signal: call.signal,
      }),

    getRecord: async (call, { record }) => (await upToDate(call)).get(record, { signal: call.signal }),

    updateRecord: async (call, { record, metadata, replace }) =>
      (await upToDate(call)).update(record, metadata, { replace, signal: call.signal }),

    ancestors: async (call, { record }) => (await upToDate(call)).ancestors(record, { signal: call.signal }),

    descendants: async (call, { record, maxDepth }) =>
      (await upToDate(call)).descendants(record, { maxDepth, signal: call.signal }),
  };

async function upToDate({ manager }: Call): Promise<Lineage> {
  await manager.flush();
  return manager.store.lineage;
}
