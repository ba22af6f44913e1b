const loadAddress = 0x10_0000;
const headerBytes = 64;
const programHeaderBytes = 56;

/** The smallest kernel that Firecracker boots: an x86-64 ELF file that halts in a loop. */
export function haltingGuest(): Buffer {
  const code = Buffer.from([0xf4, 0xeb, 0xfd]);
  const codeOffset = headerBytes + programHeaderBytes;
  const file = Buffer.concat([Buffer.alloc(codeOffset), code]);
  const set = (offset: number, bytes: number, value: number): number =>
    file.writeUIntLE(value, offset, bytes);

  file.write('\x7fELF\x02\x01\x01', 'latin1');
  set(16, 2, 2); // an executable
  set(18, 2, 62); // for x86-64
  set(20, 4, 1);
  set(24, 6, loadAddress); // its entry point
  set(32, 6, headerBytes); // where its one program header is
  set(52, 2, headerBytes);
  set(54, 2, programHeaderBytes);
  set(56, 2, 1);

  set(headerBytes, 4, 1); // a loadable segment
  set(headerBytes + 4, 4, 5); // readable and executable
  set(headerBytes + 8, 6, codeOffset);
  for (const addressField of [16, 24]) set(headerBytes + addressField, 6, loadAddress);
  for (const sizeField of [32, 40]) set(headerBytes + sizeField, 6, code.length);
  return file;
}
