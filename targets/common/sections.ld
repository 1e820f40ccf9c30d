/* Lays out a bare-metal image in the regions FLASH and RAM, which the target's memory.ld defines. */
ENTRY(reset)

SECTIONS {
    .text : {
        KEEP(*(.start))
        *(.text .text.*)
        *(.rodata .rodata.* .srodata .srodata.*)
    } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* First in RAM, so that an overflow faults instead of overwriting data. */
    .stack (NOLOAD) : {
        . += STACK_BYTES;
        stack_top = .;
    } > RAM
    .data : ALIGN(4) {
        data_start = .;
        *(.data .data.* .sdata .sdata.*)
        . = ALIGN(4);
        data_end = .;
    } > RAM AT > FLASH
    data_image = LOADADDR(.data);
    .bss (NOLOAD) : {
        bss_start = .;
        *(.bss .bss.* .sbss .sbss.* COMMON)
        bss_end = .;
    } > RAM
}
