/* The port for QEMU's micro:bit, on the nRF51's UART and TIMER0. */
#include "edgemp_port.h"
#include "icount.h"

#define UART(offset) (*(volatile uint32_t *)(0x40002000u + (offset)))
enum { STARTRX = 0x000, STARTTX = 0x008, RXDRDY = 0x108, TXDRDY = 0x11C, ENABLE = 0x500, RXD = 0x518, TXD = 0x51C };

#define TIMER(offset) (*(volatile uint32_t *)(0x40008000u + (offset)))
enum { START = 0x000, CAPTURE0 = 0x040, BITMODE = 0x508, PRESCALER = 0x510, CC0 = 0x540 };

enum { UART_ENABLED = 4, TIMER_32_BITS = 3, TIMER_MHZ = 16 };

int edgemp_port_read(void) {
    while (!UART(RXDRDY)) {}
    UART(RXDRDY) = 0;
    return (int)UART(RXD);
}

void edgemp_port_write(uint8_t byte) {
    UART(TXDRDY) = 0;
    UART(TXD) = byte;
    while (!UART(TXDRDY)) {}
}

uint32_t edgemp_port_clock(void) {
    TIMER(CAPTURE0) = 1;
    return TIMER(CC0);
}

int main(void) {
    UART(ENABLE) = UART_ENABLED;
    UART(STARTTX) = 1;
    UART(STARTRX) = 1;
    TIMER(BITMODE) = TIMER_32_BITS;
    TIMER(PRESCALER) = 0;
    TIMER(START) = 1;
    edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, TICKS_PER_INSTRUCTION(TIMER_MHZ));
}
