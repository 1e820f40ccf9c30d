/* The port's two byte functions, on standard input and output. */
#include <stdio.h>
#include <unistd.h>

#include "edgemp_port.h"

/* Longer than the desktop ever waits. A model that hangs on a remote board cannot be stopped from there. */
enum { WATCHDOG_SECONDS = 1800 };

int edgemp_port_read(void) { return getchar(); }

void edgemp_port_write(uint8_t byte) {
    putchar(byte);
    if (byte == EDGEMP_FRAME_END) {
        fflush(stdout);
        alarm(WATCHDOG_SECONDS);
    }
}
