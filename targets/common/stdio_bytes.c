/* The port's two byte functions, on standard input and output. */
#include <stdio.h>

#include "edgemp_port.h"

int edgemp_port_read(void) { return getchar(); }

void edgemp_port_write(uint8_t byte) {
    putchar(byte);
    if (byte == EDGEMP_FRAME_END) fflush(stdout);
}
