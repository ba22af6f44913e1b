export {
  type BootFiles,
  type BootFilesOptions,
  type BuildProgress,
  prepareBootFiles,
  type RootKind,
} from './boot-files.js';
export { makeOverlayDisk } from './ext4.js';
export type { ImageConfig } from './image-config.js';
