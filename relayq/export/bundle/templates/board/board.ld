/* QEMU's MPS2 and MPS3 boards start at 0, and have 4 MB of RAM at 0x21000000, which QEMU fills. */
ENTRY(reset)
MEMORY
{
    VECTORS (r) : ORIGIN = 0, LENGTH = 1K
    RAM (rwx) : ORIGIN = 0x21000000, LENGTH = 4M - 16K
}
SECTIONS
{
    .vectors : { KEEP(*(.vectors)) } > VECTORS
    .text : { *(.text* .rodata*) } > RAM
    .ARM.exidx : { *(.ARM.exidx*) } > RAM
    .data ALIGN(4096) : { *(.data*) } > RAM
    .bss : { *(.bss* COMMON) } > RAM
    stack_top = ORIGIN(RAM) + 4M;
}
