import type { Tool } from '../base/run-tool.js';
import { compressions } from './compression.js';
import { gnuTar } from './directory-xattrs.js';
import { mke2fs } from './ext4.js';
import { dpkgDeb } from './kernel-source.js';
import { skopeo } from './pull.js';

/** Every program that some kernel or root needs, once each. */
export const imageTools: readonly Tool[] = [
  ...new Map([mke2fs, gnuTar, ...compressions, skopeo, dpkgDeb].map((tool) => [tool.program, tool])).values(),
];
