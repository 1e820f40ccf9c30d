/* Start-up code for any Cortex-M. */
#include "edgemp_port.h"
#include "memory_start.h"

#define AIRCR (*(volatile uint32_t *)0xE000ED0Cu)
#define CPACR (*(volatile uint32_t *)0xE000ED88u)

int main(void);

/* Under -no-reboot, a request for a reset ends QEMU. */
static void stop(void) {
    AIRCR = 0x05FA0004u;
    for (;;) {}
}

/* Not inlined, since it may save the FPU's registers on entry. */
__attribute__((noinline)) static void start(void) {
    memory_start();
    main();
    stop();
}

void reset(void) {
#ifdef __ARM_FP
    CPACR |= 0xFu << 20; /* The FPU, and Helium with it, faults until it is enabled. */
    __asm__ volatile("dsb; isb" ::: "memory");
#endif
    start();
}

static void fault(void) {
    uint32_t exception;
    __asm__ volatile("mrs %0, ipsr" : "=r"(exception));
    edgemp_report_fault(exception);
    stop();
}

/* With nothing else enabled, every fault arrives as a HardFault. */
__attribute__((section(".start"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, fault, fault};
