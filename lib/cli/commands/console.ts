import { StringDecoder } from 'node:string_decoder';
import type { Command } from 'commander';
import { abortable } from '../../base/waiting.js';
import { action, type Context, examples } from '../context.js';
import { call, converse } from '../daemon.js';
import { displayable, toJson } from '../text.js';

export function addLogs(program: Command): void {
  program
    .command('logs')
    .description("print the latest 256 KiB of a VM's console")
    .argument('<vm>', 'it may be suspended, or have ended by itself')
    .option('-f, --follow', 'go on until the VM ends or is suspended')
    .addHelpText('after', examples('vmfork logs box', 'vmfork logs -f box | grep -i error'))
    .action(action(logs));
}

export function addSend(program: Command): void {
  program
    .command('send')
    .description("type a line on a VM's console, for a guest without the agent")
    .argument('<vm>')
    .argument('<words...>', 'joined by spaces')
    .addHelpText('after', examples('vmfork send box -- uname -a', 'vmfork logs box'))
    .action(
      action(async (context, vm: string, words: string[]) => {
        await context.output.result(
          await call(context, 'writeConsole', { vm, text: `${words.join(' ')}\n` }),
          [],
        );
      }),
    );
}

async function logs(context: Context, vm: string, { follow }: { follow?: boolean }): Promise<void> {
  const { output } = context;
  const decoder = new StringDecoder();
  let all = '';
  const onOutput = async (bytes: Buffer): Promise<void> => {
    if (!output.isJson) return output.write(process.stdout.isTTY ? displayable(decoder.write(bytes)) : bytes);
    const text = decoder.write(bytes);
    if (!follow) all += text;
    else if (text) await output.write(`${toJson({ text })}\n`);
  };
  let id = '';
  await converse(context, async (client, options) => {
    for await (const event of await client.events('readConsole', { vm, follow }, options)) {
      if ('id' in event) id = event.id;
      else await abortable(onOutput(Buffer.from(event.output, 'base64')), context.signal);
    }
  });
  if (!follow) await output.result({ id, text: all + decoder.end() }, []);
}
