ENTRY(start)

PHDRS {
  code PT_LOAD FLAGS(5);
  data PT_LOAD FLAGS(6);
}

SECTIONS {
  /* The lowest address at which Firecracker loads a kernel. */
  . = 0x100000;
  .text : { *(.text.entry) *(.text .text.*) *(.rodata .rodata.*) } :code
  . = ALIGN(4096);
  .data : { *(.tables) *(.data .data.*) *(.got .got.*) } :data
  .bss : { *(.bss .bss.*) } :data
  ASSERT(. <= 0x10c000, "The probe must end below CPU_AREAS of entry.S.")
  .directories 0x14c000 (NOLOAD) : { *(.directories) } :NONE
  ASSERT(. <= 0x200000, "The probe must end below its arena.")
  /DISCARD/ : { *(.eh_frame .note.* .comment) }
}
