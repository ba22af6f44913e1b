/** The library's messages name its options and functions. These are what a command line has for them. */
const flags: Readonly<Record<string, string>> = {
  'pass { replace: true }': 'give --replace',
  bootArgs: '--boot-args',
  bootTimeoutMs: '--boot-timeout',
  buildArgs: '--build-arg',
  buildImage: 'vmfork build',
  diskMiB: '--disk, in MiB,',
  extraModules: '--extra-module',
  lifetimeMs: '--lifetime',
  maxBytes: '--max-size',
  maxRootMiB: '--max-size',
  memoryMiB: '--memory, in MiB,',
  'network.allow': '--allow',
  'network.deny': '--deny',
  noCache: '--no-cache',
  'option envs': 'option --env',
  readyTimeoutMs: '--ready-timeout',
  requestTimeoutMs: "the image's --request-timeout",
  setupTimeoutMs: '--run-timeout',
  timeoutMs: '--timeout',
};

/** What is in quotes or part of a path is the user's, and stays as it is. */
const mention =
  /"(?:[^"\\]|\\.)*"|pass \{ replace: true \}|option envs|(?<=^| )([a-z]+(?:[A-Z]\w*|\.[a-z]+))(?:\[\d+\])?(?=[.,]?(?: |$))/g;

export function withFlagNames(message: string, names: Readonly<Record<string, string>> = flags): string {
  return message.replace(mention, (text, name: string = text) =>
    Object.hasOwn(names, name) ? (names[name] as string) : text,
  );
}
