/* Reads the instruction count that count_plugin.c keeps. */
#include <stdlib.h>
#include <unistd.h>

#include "edgemp_port.h"

uint32_t edgemp_port_clock(void) {
    uint32_t instructions;
    if (read(COUNTER_FD, &instructions, sizeof instructions) != sizeof instructions) abort();
    return instructions;
}

int main(void) { edgemp_serve(EDGEMP_EMULATED_INSTRUCTIONS, 1.0f); }
