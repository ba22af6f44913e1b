import type { Lab } from '../lab.js';
import type { Method } from './method.js';
import { stockMethod } from './stock.js';
import { vmforkMethod } from './vmfork.js';

export const methods = {
  'Full snapshot': (lab) => stockMethod(lab, 'full'),
  'stock Diff': (lab) => stockMethod(lab, 'diff'),
  'best stock': (lab) => stockMethod(lab, 'best'),
  'AgentENV, our model': (lab) => stockMethod(lab, 'agentenv'),
  'vmfork copy': (lab) => vmforkMethod(lab, { strategy: 'copy' }),
  'vmfork live': (lab) => vmforkMethod(lab, { strategy: 'live' }),
  'vmfork live, no shield': (lab) => vmforkMethod(lab, { strategy: 'live' }, { shieldParents: false }),
  'vmfork live, strict shield': (lab) => vmforkMethod(lab, { strategy: 'live' }, { shieldParents: 'strict' }),
} as const satisfies Record<string, (lab: Lab) => Promise<Method>>;

export type MethodName = keyof typeof methods;

/** Those that the experiment compares. */
export const methodNames = (Object.keys(methods) as MethodName[]).filter((name) => !name.endsWith('shield'));
