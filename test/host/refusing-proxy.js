// Stands before the simulator's API socket, and refuses a load with the text of a file while that exists.
import { existsSync, readFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';

const [front, back, faultFile] = process.argv.slice(2);

while (!existsSync(back)) await sleep(2);
createServer((client) => {
  const upstream = connect(back);
  upstream.pipe(client);
  upstream.on('error', () => client.destroy());
  client.on('error', () => upstream.destroy());
  client.on('data', (request) => {
    if (!request.includes('PUT /snapshot/load') || !existsSync(faultFile))
      return void upstream.write(request);
    const body = JSON.stringify({ fault_message: readFileSync(faultFile, 'utf8') });
    client.write(`HTTP/1.1 400 \r\nContent-Length: ${body.length}\r\n\r\n${body}`);
  });
}).listen(front);
