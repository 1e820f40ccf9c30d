/* The clock of a POSIX machine: this one, or a board behind ssh. */
#include <time.h>

#include "edgemp_port.h"

uint32_t edgemp_port_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return (uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec;
}

int main(void) { edgemp_serve(EDGEMP_NANOSECONDS, 1.0f); }
