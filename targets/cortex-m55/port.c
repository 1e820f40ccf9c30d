/* The port for QEMU's MPS3 AN547 board, timed by the SSE-300's system counter. */
#define UART_BASE 0x49303000u

#include "cmsdk_uart.h"
#include "icount.h"

#define COUNTER_CONTROL (*(volatile uint32_t *)0x58100000u)
#define COUNTER_LOW (*(volatile uint32_t *)0x58101000u)
#define COUNTER_MHZ 32

uint32_t edgemp_port_clock(void) { return COUNTER_LOW; }

int main(void) {
    uart_start();
    COUNTER_CONTROL = 1;
    edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, TICKS_PER_INSTRUCTION(COUNTER_MHZ));
}
