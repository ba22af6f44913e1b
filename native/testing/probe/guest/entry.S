// All of the probe's ring-0 code. Some hypervisors emulate ring 0 an instruction at a time,
// so it is as short as it can be, and its tables are assembled rather than built at boot.

#define MAX_CPUS 32
#define KERNEL_CODE 0x10
#define KERNEL_DATA 0x18
#define USER_DATA 0x2b
#define USER_CODE 0x33
#define FIRST_TSS 0x40

// Each vCPU has 8 KiB: its user stack, then its kernel stack, then its TSS. They follow the program
// closely, so that all that a reply touches lies in one 64 KiB block. link.ld keeps them clear.
#define CPU_AREAS 0x10c000
#define CPU_AREA_SHIFT 13
#define USER_STACK_TOP 0x1e00
#define TSS_OFFSET 0x1f80

// Present, writable, user and accessed. With the accessed and dirty bits preset, no walk writes to a table.
#define TABLE_ENTRY 0x27
#define LARGE_PAGE_ENTRY 0xe7

#define CR0_PAGED 0x80000033
#define CR4_PAE_SSE 0x620
#define MSR_EFER 0xc0000080
#define EFER_LONG_MODE 0x100
#define UART_DATA 0x3f8
#define APIC_END_OF_INTERRUPT 0xfee000b0

  .section .text.entry, "ax"
  .code64
  .globl start
start:
  xor %edi, %edi
  mov $pageMapLevel4, %eax
  mov %rax, %cr3
  mov $CR4_PAE_SSE, %eax
  mov %rax, %cr4
  mov $CR0_PAGED, %eax
  mov %rax, %cr0
  lgdt gdtPointer
  jmp enterUserMode

startSecondary:
  mov $KERNEL_DATA, %eax
  mov %eax, %ss
  mov $1, %edi
  lock xadd %edi, nextCpu

// Calls guestMain(edi = the vCPU's number, rsi = the boot parameters) in ring 3, with interrupts on.
enterUserMode:
  lidt idtPointer
  mov %edi, %ebx
  shl $CPU_AREA_SHIFT, %ebx
  lea CPU_AREAS + TSS_OFFSET(%rbx), %rsp
  mov %rsp, 4(%rsp)
  mov %edi, %eax
  shl $4, %eax
  add $FIRST_TSS, %eax
  ltr %ax
  add $CPU_AREAS + USER_STACK_TOP - 8, %ebx
  push $USER_DATA
  push %rbx
  push $0x202
  push $USER_CODE
  push $guestMain
  iretq

// Defines a function for ring 3 whose body runs in ring 0, with interrupts off. ud2 is the way in.
.macro privileged name
  .globl \name
\name:
  mov $1f, %eax
  ud2
  ret
1:
.endm

onInvalidOpcode:
  addq $2, (%rsp)
  jmp *%rax

privileged writePort
  mov %edi, %edx
  mov %esi, %eax
  out %al, %dx
  iretq

privileged writeMsr
  mov %edi, %ecx
  mov %esi, %eax
  xor %edx, %edx
  wrmsr
  iretq

// Firecracker's UART is always ready to send, and reads as zero when empty.
// Never asking for its status halves the exits per byte.
privileged writeUart
  mov $UART_DATA, %edx
2:
  mov (%rdi), %al
  out %al, %dx
  inc %rdi
  dec %rsi
  jnz 2b
  iretq

privileged readUartLine
  mov $UART_DATA, %edx
  xor %ecx, %ecx
2:
  in %dx, %al
  test %al, %al
  jz 3f
  mov %al, (%rdi, %rcx)
  inc %ecx
  cmp $'\n', %al
  je 3f
  cmp %rsi, %rcx
  jb 2b
3:
  mov %ecx, %eax
  iretq

privileged haltUnlessWoken
  cmp %edi, wakeCount
  jne 2f
  sti
  hlt
2:
  iretq

onUartInterrupt:
  movb $1, uartSignalled
onDeviceInterrupt:
  lock incl wakeCount
onSpuriousInterrupt:
  iretq

onWakeInterrupt:
  push %rax
  mov $APIC_END_OF_INTERRUPT, %eax
  movl $0, (%rax)
  pop %rax
  iretq

// Copied to low memory, where the other vCPUs start in real mode.
  .code16
  .globl trampoline, trampolineEnd
trampoline:
  lgdtl %cs:gdtPointer - trampoline
  mov $CR4_PAE_SSE, %eax
  mov %eax, %cr4
  mov $pageMapLevel4, %eax
  mov %eax, %cr3
  mov $MSR_EFER, %ecx
  mov $EFER_LONG_MODE, %eax
  xor %edx, %edx
  wrmsr
  mov $CR0_PAGED, %eax
  mov %eax, %cr0
  ljmpl $KERNEL_CODE, $startSecondary
gdtPointer:
  .word gdtEnd - gdt - 1
  .quad gdt
trampolineEnd:
  .code64

idtPointer:
  .word idtEnd - idt - 1
  .quad idt

  .data
  .balign 16
gdt:
  .quad 0, 0
  .quad 0x00af9b000000ffff  // KERNEL_CODE
  .quad 0x00cf93000000ffff  // KERNEL_DATA
  .quad 0
  .quad 0x00cff3000000ffff  // USER_DATA
  .quad 0x00affb000000ffff  // USER_CODE
  .quad 0
  .set tss, CPU_AREAS + TSS_OFFSET
  .rept MAX_CPUS
  .quad 0x0000890000000067 | tss << 16, 0
  .set tss, tss + (1 << CPU_AREA_SHIFT)
  .endr
gdtEnd:

// The linker puts `start` at 0x100000, so the upper half of every handler's address is 0x10.
.macro gate vector, handler
  .org idt + \vector * 16
  .word \handler - start, KERNEL_CODE, 0x8e00, 0x10, 0, 0, 0, 0
.endm

// Any other exception becomes a triple fault, which ends Firecracker.
idt:
  gate 0x06, onInvalidOpcode
  gate 0x24, onUartInterrupt
  gate 0x25, onDeviceInterrupt
  gate 0x26, onDeviceInterrupt
  gate 0x27, onDeviceInterrupt
  gate 0x28, onWakeInterrupt
  gate 0x2f, onSpuriousInterrupt
idtEnd:

  .globl wakeCount, uartSignalled
nextCpu:
  .long 1
wakeCount:
  .long 0
uartSignalled:
  .byte 1

// An identity map of the first GiB. Ring 3 adds the rest.
  .section .tables, "aw"
  .balign 4096
  .globl directoryPointers
pageMapLevel4:
  .quad directoryPointers + TABLE_ENTRY
  .balign 4096
directoryPointers:
  .quad firstDirectory + TABLE_ENTRY
  .balign 4096
firstDirectory:
  .set page, 0
  .rept 512
  .quad page << 21 | LARGE_PAGE_ENTRY
  .set page, page + 1
  .endr

  .section .note.GNU-stack, "", @progbits
