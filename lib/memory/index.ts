export { type ErrorFacts, VmforkError, type VmforkErrorCode } from '../base/errors.js';
export type { WaitOptions } from '../base/waiting.js';
export type { FaultLatency, FreezeOptions, GuestStats, MemoryCapture, MemoryGuest } from './guest.js';
export { type MapOptions, MemoryImage, type OpenImageOptions, type OverlayOptions } from './image.js';
export type { MemoryLayer } from './layer.js';
export type { ByteRange, FillOptions, LayerTarget } from './options.js';
export type { MemoryServer, ServeOptions } from './server.js';
export type { MemoryMode, MemoryView, ViewStats } from './view.js';
export { saveVmstate } from './vmstate.js';
