import { writeFile } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { readStart } from './compression.js';
import { type Tree, toRawPath } from './tree.js';
import type { Workspace } from './workspace.js';

/** What a container image says of its commands. The optional parts are absent if it does not set them. */
export interface ImageConfig {
  env: string[];
  workdir: string;
  user: string;
  entrypoint?: string[];
  cmd?: string[];
  /** What runs a Dockerfile's steps that are given as text. */
  shell?: string[];
  /** The program of its HEALTHCHECK, with the arguments. */
  healthcheck?: string[];
}

export const configPath = '/etc/vmfork/image.json';
export const maxJsonBytes: number = 4 * 2 ** 20;

/** The JSON in one of a tree's files, or undefined if there is none. */
export async function readJson(tree: Tree, path: string): Promise<unknown> {
  const node = tree.find(toRawPath(path));
  if (node?.type !== 'file' || node.size > maxJsonBytes) return undefined;
  const text = new TextDecoder().decode(await readStart(node, node.size));
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export function isText(value: unknown): value is string {
  return typeof value === 'string' && !value.includes('\0');
}

/** Checks the parts of a configuration, any of which may be missing or null. */
export function toImageConfig(
  label: string,
  given: Partial<Record<keyof ImageConfig, unknown>>,
): ImageConfig {
  const malformed = (name: string, expected: string): VmforkError =>
    new VmforkError('INVALID_FILE', `${label} is malformed. Its ${name} must be ${expected}.`);
  const text = (name: 'workdir' | 'user', fallback: string): string => {
    const value = given[name] || fallback;
    if (isText(value)) return value;
    throw malformed(name, 'a string');
  };
  const list = (name: keyof ImageConfig): string[] => {
    const value = given[name] ?? [];
    if (Array.isArray(value) && value.every(isText)) return value;
    throw malformed(name, 'a list of strings');
  };
  const config: ImageConfig = { env: list('env'), workdir: text('workdir', '/'), user: text('user', 'root') };
  for (const name of ['entrypoint', 'cmd', 'shell', 'healthcheck'] as const) {
    if (list(name).length > 0) config[name] = list(name);
  }
  return config;
}

/** A directory or plain tar may bring a configuration of its own. */
export async function readOwnConfig(tree: Tree): Promise<ImageConfig> {
  const label = `The image's ${configPath}`;
  const own = tree.find(configPath) ? await readJson(tree, configPath) : {};
  if (typeof own !== 'object' || own === null || Array.isArray(own)) {
    throw new VmforkError('INVALID_FILE', `${label} is not a JSON object. Correct or remove it.`);
  }
  return toImageConfig(label, own);
}

export async function addConfig(tree: Tree, config: ImageConfig, workspace: Workspace): Promise<void> {
  const bytes = Buffer.from(`${JSON.stringify(config)}\n`);
  const source = workspace.newPath();
  await writeFile(source, bytes);
  tree.add(configPath, {
    type: 'file',
    mode: 0o644,
    uid: 0,
    gid: 0,
    mtimeSeconds: 0,
    source,
    offset: 0,
    size: bytes.length,
  });
}
