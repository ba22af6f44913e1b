import type { Command } from 'commander';

type Add = (program: Command, args: readonly string[]) => void;

/** In the order of the help. */
const groups: Record<string, Record<string, () => Promise<Add>>> = {
  'VMs:': {
    start: async () => (await import('./start.js')).addStart,
    fork: async () => (await import('./start.js')).addFork,
    ls: async () => (await import('./list.js')).addList,
    inspect: async () => (await import('./inspect.js')).addInspect,
    stats: async () => (await import('./inspect.js')).addStats,
    meta: async () => (await import('./inspect.js')).addMeta,
    suspend: async () => (await import('./vms.js')).addSuspend,
    rollback: async () => (await import('./vms.js')).addRollback,
    kill: async () => (await import('./vms.js')).addKill,
  },
  'Guests:': {
    exec: async () => (await import('./exec.js')).addExec,
    cp: async () => (await import('./copy.js')).addCopy,
    forward: async () => (await import('./forward.js')).addForward,
    logs: async () => (await import('./console.js')).addLogs,
    send: async () => (await import('./console.js')).addSend,
  },
  'The store:': {
    build: async () => (await import('./build.js')).addBuild,
    snapshot: async () => (await import('./snapshot.js')).addSnapshot,
    tree: async () => (await import('./tree.js')).addTree,
  },
  'A fleet:': {
    hosts: async () => (await import('./fleet.js')).addHosts,
    drain: async () => (await import('./fleet.js')).addDrain,
    publish: async () => (await import('./fleet.js')).addPublish,
  },
  'This machine:': {
    serve: async () => (await import('./serve.js')).addServe,
    demo: async () => (await import('./demo.js')).addDemo,
    doctor: async () => (await import('./host.js')).addDoctor,
    setup: async () => (await import('./host.js')).addSetup,
    bench: async () => (await import('./bench.js')).addBench,
  },
};

/** Loading every command takes longer than running most, so all are added only if `args` name none. */
export async function addCommands(program: Command, args: readonly string[]): Promise<void> {
  const named = firstOwnWord(program, args);
  const loadNamed = Object.values(groups).find((group) => Object.hasOwn(group, named))?.[named];
  if (loadNamed) return (await loadNamed())(program, args);
  for (const [heading, group] of Object.entries(groups)) {
    program.commandsGroup(heading);
    for (const add of await Promise.all(Object.values(group).map((load) => load()))) add(program, args);
  }
}

/** The first word that is neither one of the program's options nor the value of one. */
function firstOwnWord(program: Command, [word = '', ...rest]: readonly string[]): string {
  const option = program.options.find(({ long }) => long === word.split('=')[0]);
  if (!option) return word;
  return firstOwnWord(program, option.required && word === option.long ? rest.slice(1) : rest);
}
