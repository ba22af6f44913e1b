import { readdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Sandbox } from 'vmfork/sandbox';

export interface Workload {
  name: string;
  description: string;
  /** Runs in the parent, and is not recorded. */
  prepare(parent: Sandbox, wheels: string): Promise<void>;
  work(child: Sandbox): Promise<void>;
}

export const patienceMs = 1_800_000;

const orders = 600_000;
const customers = 50_000;
const repricedCustomers = 250;

const heapProgram = `
import random

rng = random.Random(1)
orders, by_customer = [], [[] for _ in range(${customers})]
for number in range(${orders}):
    customer = int(rng.random() * ${customers})
    order = {"id": number, "customer": customer, "reference": f"order-{number:09}",
             "prices": [rng.random(), rng.random(), rng.random()], "total": None}
    orders.append(order)
    by_customer[customer].append(order)
print(flush=True)

open("/dev/shm/ask").read()
revenue = sum(sum(order["prices"]) for order in orders[-${orders / 20}:])
for own in rng.sample(by_customer, ${repricedCustomers}):
    for order in own:
        order["prices"] = [0.9 * price for price in order["prices"]]
        order["total"] = sum(order["prices"])
with open("/dev/shm/answer", "w") as answer:
    print("revenue", revenue, file=answer)
open("/dev/shm/ask").read()
`;

export const workloads: readonly Workload[] = [
  {
    name: 'first-command',
    description: 'A child of an idle sandbox does the steps after a fork, and answers `echo ready`.',
    prepare: echo,
    work: echo,
  },
  {
    name: 'heap',
    description:
      `A Python process holds ${orders} generated orders as dicts, lists, strings and floats. In the child it ` +
      `sums the newest twentieth, and reprices those of ${repricedCustomers} random customers of ${customers}.`,
    async prepare(parent) {
      await shell(parent, 'mkfifo /dev/shm/ask /dev/shm/answer');
      const python = await parent.commands.spawn(['python3', '-c', heapProgram], { timeoutMs: 0 });
      for await (const _line of python.stdout.iterator({ destroyOnReturn: false })) {
        await python.disconnect();
        await shell(parent, `grep RssAnon /proc/${python.pid}/status`);
        return;
      }
      throw new Error('Python ended before it had built its heap.');
    },
    work: (child) => shell(child, 'echo >/dev/shm/ask; cat /dev/shm/answer', /^revenue \d+/),
  },
  {
    name: 'pytest',
    description:
      'The parent has installed toolz and pytest with pip. The child runs all the tests in toolz/tests, ' +
      'for the first time.',
    async prepare(parent, wheels) {
      for (const name of await readdir(wheels))
        await parent.files.write(`/tmp/wheels/${name}`, await readFile(join(wheels, name)));
      const install = 'install --no-index --find-links . --break-system-packages toolz pytest';
      await shell(parent, `cd /tmp/wheels; python3 "$(echo pip-*.whl)/pip" ${install}; sync`);
    },
    work: (child) =>
      shell(
        child,
        'cd /usr/local/lib/python3*/dist-packages/toolz; python3 -m pytest -q tests',
        /\d{3} passed/,
      ),
  },
];

async function echo(box: Sandbox): Promise<void> {
  const { stdout } = await box.commands.run(['echo', 'ready'], { timeoutMs: patienceMs });
  if (stdout !== 'ready\n') throw new Error(`The guest answered ${JSON.stringify(stdout)}.`);
}

async function shell(box: Sandbox, script: string, expected = /^/): Promise<void> {
  const { stdout } = await box.commands.run(['sh', '-ec', script], { timeoutMs: patienceMs });
  if (!expected.test(stdout)) throw new Error(`The guest answered ${JSON.stringify(stdout)}.`);
  if (stdout) console.log(`  ${stdout.trimEnd().split('\n').at(-1)}`);
}
