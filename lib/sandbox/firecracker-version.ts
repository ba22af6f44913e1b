import { VmforkError } from '../base/errors.js';
import { isAtLeast, oldestSandboxVersion } from '../firecracker/binary.js';
import type { FirecrackerBinary } from '../index.js';

/** For new sandboxes. One that exists can still be woken or taken on, since it runs on no other release. */
export function checkSandboxSupport({ path, version }: FirecrackerBinary): void {
  if (isAtLeast(version, oldestSandboxVersion)) return;
  const message = `${path} is Firecracker ${version}, and sandboxes need ${oldestSandboxVersion} or later. Run "npx vmfork setup", use the binary that it prints, and build the image with that.`;
  throw new VmforkError('UNSUPPORTED_VERSION', message, { path, version });
}
