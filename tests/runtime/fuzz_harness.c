/* Feeds the harness one stream of bytes. Build it with -fsanitize=fuzzer,address,undefined.
 *
 * A fuzzer would never guess a checksum, so the input is read twice: as raw bytes, and as pieces, each led by its
 * length, that are sent as well-formed frames. Then a good request must still be answered. */
#include <stdlib.h>
#include <string.h>

#include "edgemp_frame.h"
#include "edgemp_port.h"

static const uint8_t *input;
static size_t input_left;
static uint8_t output[4096];
static size_t written;
static uint32_t ticks;

int edgemp_port_read(void) { return input_left ? (--input_left, *input++) : -1; }
void edgemp_port_write(uint8_t byte) { output[written++ % sizeof output] = byte; }
uint32_t edgemp_port_clock(void) { return ticks += 50000; }

static void serve(const uint8_t *bytes, size_t count) {
    input = bytes, input_left = count, written = 0;
    edgemp_serve(EDGEMP_CYCLES, 1.0f);
}

static void serve_framed(const uint8_t *bytes, size_t words) {
    static uint8_t frame[sizeof output];
    written = 0;
    edgemp_frame_begin();
    for (size_t i = 0; i < words; ++i) {
        uint32_t word;
        memcpy(&word, bytes + 4 * i, 4);
        edgemp_frame_send_word(word);
    }
    edgemp_frame_end();
    memcpy(frame, output, written);
    serve(frame, written);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    serve(bytes, count);
    while (count > 0) {
        size_t words = *bytes % 16;
        if (1 + 4 * words > count) break;
        serve_framed(bytes + 1, words);
        bytes += 1 + 4 * words, count -= 1 + 4 * words;
    }

    static const uint8_t describe[8] = {2, 1, 7}, description[8] = {0xC1, 2, 130, 7, 0, 't', 'o', 'y'};
    serve_framed(describe, 2);
    if (written < sizeof description || memcmp(output, description, sizeof description) != 0) abort();
    return 0;
}
