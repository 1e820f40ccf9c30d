/* Start-up code and port for QEMU's RISC-V `virt` board. */
#include "edgemp_port.h"
#include "memory_start.h"

#define UART_DATA (*(volatile uint8_t *)0x10000000u)
#define UART_STATUS (*(volatile uint8_t *)0x10000005u)
#define FINISHER (*(volatile uint32_t *)0x100000u)

enum { RX_READY = 0x01, TX_EMPTY = 0x20, POWER_OFF = 0x5555, FPU_INITIAL = 0x2000 };

/* Naming Zicsr in -march would make GCC 12 pick the wrong libraries. */
#define WITH_CSRS(instruction) ".option push\n.option arch, +zicsr\n" instruction "\n.option pop"

int edgemp_port_read(void) {
    while (!(UART_STATUS & RX_READY)) {}
    return UART_DATA;
}

void edgemp_port_write(uint8_t byte) {
    while (!(UART_STATUS & TX_EMPTY)) {}
    UART_DATA = byte;
}

/* Exact under `-icount shift=0`, and noise without it. */
uint32_t edgemp_port_clock(void) {
    uint32_t instructions;
    __asm__ volatile(WITH_CSRS("csrr %0, minstret") : "=r"(instructions));
    return instructions;
}

__attribute__((aligned(4))) static void fault(void) {
    uint32_t cause;
    __asm__ volatile(WITH_CSRS("csrr %0, mcause") : "=r"(cause));
    edgemp_report_fault(cause);
    for (;;) FINISHER = POWER_OFF;
}

__attribute__((used)) static void start(void) {
    __asm__ volatile(WITH_CSRS("csrw mtvec, %0") : : "r"(fault));
#ifdef __riscv_flen
    __asm__ volatile(WITH_CSRS("csrs mstatus, %0") : : "r"(FPU_INITIAL) : "memory");
#endif
    memory_start();
    edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, 1.0f);
}

__attribute__((naked, section(".start"))) void reset(void) { __asm__("la sp, stack_top\nj start"); }
