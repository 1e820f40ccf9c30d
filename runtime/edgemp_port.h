/* What the edgemp harness needs from a board: three functions, and a call to edgemp_serve.
 *
 *     #include "edgemp_cycles.h"
 *     #include "edgemp_port.h"
 *
 *     int edgemp_port_read(void) { return uart_has_byte() ? uart_byte() : -1; }
 *     void edgemp_port_write(uint8_t byte) { uart_send(byte); }
 *     uint32_t edgemp_port_clock(void) { return edgemp_cycles(); }
 *
 *     int main(void) {
 *         board_start();
 *         edgemp_cycles_start();
 *         for (;;) edgemp_serve(EDGEMP_CYCLES, 1.0f);
 *     }
 */
#ifndef EDGEMP_PORT_H
#define EDGEMP_PORT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The board provides ---- */

/* The next byte from the desktop. With none waiting, either wait or return a negative number. */
int edgemp_port_read(void);

/* Send a byte unchanged. A port that buffers must flush after EDGEMP_FRAME_END, which occurs nowhere else. */
void edgemp_port_write(uint8_t byte);
#define EDGEMP_FRAME_END 0xC0u

/* A counter that rises, and wraps at 2^32. */
uint32_t edgemp_port_clock(void);

/* ---- The harness provides ---- */

typedef enum { EDGEMP_NANOSECONDS, EDGEMP_CYCLES, EDGEMP_EMULATED_INSTRUCTIONS } edgemp_unit;

/* Answer requests until edgemp_port_read returns a negative number; call it again to go on.
 * Times are reported in `unit`, of which each is `ticks_per_unit` ticks of edgemp_port_clock. */
void edgemp_serve(edgemp_unit unit, float ticks_per_unit);

/* Optional, for a fault handler: tell the desktop at once, so that it need not wait for silence. */
void edgemp_report_fault(uint32_t cause);

#ifdef __cplusplus
}
#endif

#endif
