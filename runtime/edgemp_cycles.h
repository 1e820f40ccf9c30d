/* The DWT cycle counter of Cortex-M3, M4, M7, M33, M55 and M85, for edgemp_port_clock.
 * Cortex-M0, M0+ and M23 have none, and under QEMU it reads 0: use a timer there. */
#ifndef EDGEMP_CYCLES_H
#define EDGEMP_CYCLES_H

#include <stdint.h>

#define EDGEMP_DEMCR (*(volatile uint32_t *)0xE000EDFCu)
#define EDGEMP_DWT_CTRL (*(volatile uint32_t *)0xE0001000u)
#define EDGEMP_DWT_CYCCNT (*(volatile uint32_t *)0xE0001004u)
#define EDGEMP_DWT_LAR (*(volatile uint32_t *)0xE0001FB0u)

static inline void edgemp_cycles_start(void) {
    EDGEMP_DEMCR |= 1ul << 24;    /* TRCENA */
    EDGEMP_DWT_LAR = 0xC5ACCE55u; /* Cortex-M7 locks the unit at reset */
    EDGEMP_DWT_CTRL |= 1u;        /* CYCCNTENA */
}

static inline uint32_t edgemp_cycles(void) { return EDGEMP_DWT_CYCCNT; }

#endif
