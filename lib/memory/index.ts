export { type ErrorFacts, VmforkError, type VmforkErrorCode } from '../base/errors.js';
export type { WaitOptions } from '../base/waiting.js';
export { type BudgetStats, SetAsideBudget } from './budget.js';
export type { Drainable, FreezeOptions, Frozen, ServedGuest } from './guest.js';
export {
  type MapOptions,
  type MemoryCapture,
  type MemoryGuest,
  MemoryImage,
  type MemoryServer,
  type OpenImageOptions,
  type OverlayOptions,
} from './image.js';
export type { MemoryLayer } from './layer.js';
export type { ByteRange, FillOptions, LayerTarget } from './options.js';
export type { ImageServer, ServeOptions } from './server.js';
export type { FaultLatency, GuestStats } from './stats.js';
export type { MemoryMode, MemoryView, ViewMode, ViewStats } from './view.js';
export { saveVmstate } from './vmstate.js';
