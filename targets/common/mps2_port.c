/* The port for QEMU's MPS2 boards. The target defines UART_BASE, TIMER_BASE and TIMER_MHZ. */
#include "cmsdk_uart.h"
#include "icount.h"

/* This timer has 32 bits. SysTick has 24, and would wrap within one long call. */
typedef struct {
    uint32_t control, value, reload;
} cmsdk_timer;

#define TIMER ((volatile cmsdk_timer *)TIMER_BASE)

uint32_t edgemp_port_clock(void) { return ~TIMER->value; }

int main(void) {
    uart_start();
    TIMER->reload = UINT32_MAX;
    TIMER->control = 1;
    edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, TICKS_PER_INSTRUCTION(TIMER_MHZ));
}
