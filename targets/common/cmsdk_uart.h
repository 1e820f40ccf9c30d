/* The port's two byte functions, on the UART of Arm's MPS boards at UART_BASE. */
#include "edgemp_port.h"

typedef struct {
    uint32_t data, state, control, interrupts, baud_divider;
} cmsdk_uart;

#define UART ((volatile cmsdk_uart *)UART_BASE)

enum { TX_FULL = 1, RX_FULL = 2 };
enum { TX_ENABLE = 1, RX_ENABLE = 2 };

static void uart_start(void) {
    UART->baud_divider = 16;
    UART->control = TX_ENABLE | RX_ENABLE;
    (void)UART->data; /* Prompts QEMU to look for input. */
}

int edgemp_port_read(void) {
    while (!(UART->state & RX_FULL)) {}
    return (int)UART->data;
}

void edgemp_port_write(uint8_t byte) {
    while (UART->state & TX_FULL) {}
    UART->data = byte;
}
