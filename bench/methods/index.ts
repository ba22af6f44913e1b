import type { Lab } from '../lab.js';
import type { Method } from './method.js';
import { stockMethod } from './stock.js';
import { vmforkMethod } from './vmfork.js';

export const methods = {
  'Full snapshot': (lab) => stockMethod(lab, 'full'),
  'best stock': (lab) => stockMethod(lab, 'best'),
  'AgentENV, our model': (lab) => stockMethod(lab, 'agentenv'),
  'no capture': (lab) => stockMethod(lab, 'floor'),
  vmfork: (lab) => vmforkMethod(lab),
  'vmfork, by copy': (lab) => vmforkMethod(lab, { strategy: 'copy' }),
  'vmfork, no shield': (lab) => vmforkMethod(lab, {}, { shieldParents: false }),
  'vmfork, strict shield': (lab) => vmforkMethod(lab, {}, { shieldParents: 'strict' }),
} as const satisfies Record<string, (lab: Lab) => Promise<Method>>;

export type MethodName = keyof typeof methods;
