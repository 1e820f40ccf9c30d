/* Start-up code and port for QEMU's Arm `virt` board. The image links to Linux's C library, and runs without Linux. */
#include <elf.h>

#include "edgemp_port.h"

#define UART(offset) (*(volatile uint32_t *)(0x09000000ul + (offset)))
enum { DATA = 0x00, FLAGS = 0x18, CONTROL = 0x30 };
enum { RX_EMPTY = 0x10, TX_FULL = 0x20, ENABLED = 0x301 };

#define SET(name, value) __asm__ volatile("msr " name ", %0\n isb" : : "r"((uint64_t)(value)) : "memory")
#define GET(name, variable) __asm__ volatile("mrs %0, " name : "=r"(variable))

int edgemp_port_read(void) {
    while (UART(FLAGS) & RX_EMPTY) {}
    return (uint8_t)UART(DATA);
}

void edgemp_port_write(uint8_t byte) {
    while (UART(FLAGS) & TX_FULL) {}
    UART(DATA) = byte;
}

/* Under `-icount shift=0` each instruction takes one cycle. */
uint32_t edgemp_port_clock(void) {
    uint64_t cycles;
    GET("pmccntr_el0", cycles);
    return (uint32_t)cycles;
}

/* Aligned to serve as the vector table, whose first entry takes every fault while the stack is SP_EL0. */
__attribute__((aligned(2048))) static void fault(void) {
    uint64_t cause;
    GET("esr_el1", cause);
    edgemp_report_fault((uint32_t)cause);
    for (;;) {}
}

/* Without the MMU all memory counts as a device's, where unaligned vectors fault. */
static void map_memory(void) {
    __attribute__((aligned(4096))) static const uint64_t gigabytes[4] = {0x00000401 /* devices */, 0x40000405 /* RAM */};
    SET("mair_el1", 0xFF00);
    SET("tcr_el1", 0x800020); /* 32-bit addresses */
    SET("ttbr0_el1", gigabytes);
    SET("sctlr_el1", 0x30D01805);
}

/* The C library picks its memcpy and memset at start-up, and keeps errno behind the thread pointer. */
static void start_library(void) {
    extern const Elf64_Rela __rela_iplt_start[], __rela_iplt_end[];
    static uint64_t thread[512];
    SET("tpidr_el0", thread);
    for (const Elf64_Rela *choice = __rela_iplt_start; choice < __rela_iplt_end; ++choice) {
        *(uint64_t *)choice->r_offset = ((uint64_t (*)(uint64_t))choice->r_addend)(0);
    }
}

__attribute__((used)) void start(void) {
    SET("vbar_el1", fault);
    map_memory();
    start_library();
    SET("pmcr_el0", 1);
    SET("pmcntenset_el0", 1u << 31);
    UART(CONTROL) = ENABLED;
    edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, 1.0f);
}

/* Enables the FPU, and puts both stacks below the image. */
__asm__(".text\n.global _start\n_start:\n"
        "mov x0, #0x300000\n msr cpacr_el1, x0\n isb\n"
        "mov x0, #0x40400000\n mov sp, x0\n msr spsel, #0\n mov sp, x0\n b start");
