import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { type Command, InvalidArgumentError } from 'commander';
import { rethrow, VmforkError } from '../../base/errors.js';
import { closeLostClients } from '../../base/lost-clients.js';
import { ended } from '../../base/waiting.js';
import type { DaemonClient } from '../../daemon/client.js';
import { whyNotRunning } from '../../daemon/inventory.js';
import { checkPeerIsOwner } from '../../sandbox/peer-user.js';
import { action, type Context, examples } from '../context.js';
import { converse } from '../daemon.js';
import { reportFailure } from '../failures.js';

interface Mapping {
  local: number;
  port: number;
}

export function addForward(program: Command): void {
  program
    .command('forward')
    .description("lead ports of this machine's loopback to a sandbox's, until Ctrl-C")
    .argument('<vm>')
    .argument(
      '<[local:]port...>',
      'by default the local port is the same, and 0 is any free one',
      collectMapping,
    )
    .addHelpText('after', examples('vmfork forward box 8000', 'vmfork forward box 8080:80 0:5432'))
    .action(
      action((context, vm: string, mappings: Mapping[]) =>
        converse(context, (client) => forward(context, client, vm, mappings)),
      ),
    );
}

function collectMapping(text: string, earlier: Mapping[] = []): Mapping[] {
  const [, local, port] = /^(?:(\d{1,5}):)?(\d{1,5})$/.exec(text.trim()) ?? [];
  const mapping = { local: Number(local ?? port), port: Number(port) };
  if (mapping.port >= 1 && mapping.port <= 65_535 && mapping.local <= 65_535) return [...earlier, mapping];
  throw new InvalidArgumentError('Give a port such as 8000, or a local and a guest port such as 8080:80.');
}

async function forward(
  { output, signal }: Context,
  client: DaemonClient,
  word: string,
  mappings: Mapping[],
): Promise<void> {
  const entry = await client.call('getVm', { vm: word }, { signal });
  const vm = entry.id;
  if (entry.endedAt) throw whyNotRunning(entry);
  // This fails, or wakes it, as a connection would.
  await client.call('listCommands', { vm }, { signal });

  const relay = async (socket: Socket, port: number): Promise<void> => {
    await checkPeerIsOwner(socket);
    const guest = await client.connectPort({ vm, port }, { signal });
    await ended(Promise.all([pipeline(socket, guest, { signal }), pipeline(guest, socket, { signal })]));
    guest.destroy();
  };
  const servers = mappings.map(({ local, port }) =>
    createServer({ allowHalfOpen: true }, (socket) => {
      relay(
        socket.on('error', () => socket.destroy()),
        port,
      )
        .catch((error) => signal.aborted || reportFailure(output, error))
        .finally(() => socket.destroy());
    }).listen(local, '127.0.0.1'),
  );
  for (const server of servers) closeLostClients(server);
  try {
    await Promise.all(servers.map((server) => once(server, 'listening'))).catch(rethrow);
    const ports = servers.map((server, index) => ({
      address: `127.0.0.1:${(server.address() as AddressInfo).port}`,
      port: mappings[index]?.port,
    }));
    await output.result(
      ports,
      ports.map(({ address }) => address),
    );
    output.remark('Forwarding, for this user and root alone. Ctrl-C ends it.');
    // The console's stream ends with the VM.
    for await (const _ of await client.events('readConsole', { vm, follow: true }, { signal }));
    throw new VmforkError(
      'INVALID_STATE',
      `${word} has ended or is suspended, so its ports are closed. See "vmfork ls --all".`,
    );
  } finally {
    for (const server of servers) server.close();
  }
}
