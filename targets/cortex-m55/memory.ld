/* The core boots from its small ITCM, so the vectors go there. The board's 2 MiB SRAM stands in for flash. */
MEMORY {
    ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    FLASH (rx) : ORIGIN = 0x01000000, LENGTH = 2M
    RAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
}
SECTIONS {
    .vectors : { KEEP(*(.start)) } > ITCM
}
STACK_BYTES = 16K;
INCLUDE sections.ld
