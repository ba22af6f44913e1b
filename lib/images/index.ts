export { type BootFiles, type BootFilesOptions, prepareBootFiles } from './boot-files.js';
export type { BuildProgress, SourceOptions } from './build-steps.js';
export type { BuildCache } from './cache.js';
export type { LayeredProgress } from './dockerfile/build.js';
export {
  checkDockerfileOptions,
  type DockerfileOptions,
  dockerfileOptionNames,
} from './dockerfile/options.js';
export { makeOverlayDisk } from './ext4.js';
export type { ImageConfig } from './image-config.js';
export {
  type LayeredFiles,
  type LayeredOptions,
  prepareLayeredFiles,
  type RunStep,
} from './layered-files.js';
export { affordableKinds, deviceName, type RootKind, rootBootArgs } from './root-devices.js';
