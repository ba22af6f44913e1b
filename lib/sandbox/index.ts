export {
  type BootFiles,
  type BootFilesOptions,
  type BuildProgress,
  type DockerfileOptions,
  type ImageConfig,
  prepareBootFiles,
  type RootKind,
} from '../images/index.js';
export type { CommandExit } from './agent/command-reader.js';
export type {
  CommandLine,
  FollowOptions,
  KillOptions as CommandKillOptions,
  LaunchOptions as CommandLaunchOptions,
} from './agent/command-requests.js';
export type { FileData } from './agent/file-data.js';
export type { AgentLimits, RequestOptions } from './agent/settings.js';
export { buildImage } from './build-image.js';
export type { BuildImageOptions, ImageDrive, ImageProgress, SetupStep } from './build-options.js';
export type { FileChange } from './changes.js';
export {
  type AttachedCommand,
  CommandExitError,
  type CommandHandle,
  type CommandResult,
} from './command-handle.js';
export type { CommandProcess } from './command-process.js';
export type {
  CommandConnectOptions,
  CommandListOptions,
  CommandStartOptions,
  Commands,
  OutputOptions,
  ProcessInfo,
  SpawnOptions,
} from './commands.js';
export type { FileMetadata } from './file-metadata.js';
export {
  type EntryInfo,
  type FileListOptions,
  type FileOptions,
  type FileReadOptions,
  type Files,
  FileType,
  type FileWriteOptions,
  type WatchOptions,
  type WriteEntry,
  type WriteInfo,
} from './files.js';
export type { SandboxMetrics } from './metrics.js';
export type {
  MachineOptions,
  SandboxCreateOptions,
  SandboxFanOutOptions,
  SandboxForkOptions,
  SandboxIdentity,
  SandboxOptions,
  SandboxRestoreOptions,
  SandboxSettings,
  SandboxWakeOptions,
} from './options.js';
export type { Pty, PtyConnectOptions, PtyCreateOptions, PtySize } from './pty.js';
export { Sandbox } from './sandbox.js';
export type { OutputListener } from './service.js';
export type { ReadyCheck, ServiceOptions } from './service-options.js';
export { type FilesystemEvent, FilesystemEventType, type WatchHandle } from './watch.js';
