// The prelude and vmfork/sandbox of the examples that get Linux guests. Both are the real thing, with the
// patience that the emulated host needs.
import { Host } from 'vmfork';
import { buildImage as build, Sandbox } from 'vmfork/sandbox';

export * from 'vmfork/sandbox';
export { report } from './report.js';

const timeoutMs = 600_000;

const open = Host.open.bind(Host);
// Refilling a pool takes the only processor from the guests.
Host.open = (options) => open({ pool: 0, ...options });

const { boot } = Host.prototype;
Host.prototype.boot = function (options) {
  return boot.call(this, { ...options, readyTimeoutMs: timeoutMs });
};

export const buildImage = (host, options) => build(host, { requestTimeoutMs: timeoutMs, ...options });

let opening;
const host = () => (opening ??= Host.open());

export const values = {
  host,
  box: async () => Sandbox.create(await host(), 'task'),
  from: async () => 'python:3.12-slim',
  name: async () => 'jailed',
  untrustedText: async () => '$(false)',
};

export const close = async () => (await opening)?.close();
