#include "edgemp_frame.h"

#include <string.h>

#include "edgemp_port.h"

/* START and END never occur in UTF-8, so a boot message cannot look like a frame. */
#define START 0xC1u
#define END EDGEMP_FRAME_END
#define ESCAPE 0xDBu
#define ESCAPE_FLIP 0x20u

#define CRC_INITIAL 0xFFFFFFFFu
#define CRC_POLYNOMIAL 0xEDB88320u
#define CRC_RESIDUE 0xDEBB20E3u /* What is left after any message followed by its own CRC-32. */

static uint32_t sent_crc;

static uint32_t crc_update(uint32_t crc, uint8_t byte) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1u ? CRC_POLYNOMIAL : 0u);
    return crc;
}

edgemp_frame_state edgemp_frame_receive(edgemp_frame_reader *reader, uint8_t byte) {
    if (byte == START) {
        reader->open = true;
        reader->escaped = false;
        reader->bytes = 0;
        reader->crc = CRC_INITIAL;
        return EDGEMP_FRAME_PENDING;
    }
    if (byte == END) {
        bool whole = reader->open && !reader->escaped && reader->bytes >= 4 && reader->bytes % 4 == 0;
        reader->open = false;
        return whole && reader->crc == CRC_RESIDUE ? EDGEMP_FRAME_COMPLETE : EDGEMP_FRAME_DAMAGED;
    }
    if (reader->bytes / 4 == reader->capacity) reader->open = false;
    if (!reader->open) return EDGEMP_FRAME_PENDING;
    if (byte == ESCAPE && !reader->escaped) {
        reader->escaped = true;
        return EDGEMP_FRAME_PENDING;
    }

    if (reader->escaped) byte ^= ESCAPE_FLIP;
    reader->escaped = false;
    reader->crc = crc_update(reader->crc, byte);
    reader->word = (reader->word >> 8) | ((uint32_t)byte << 24);
    if (++reader->bytes % 4 == 0) memcpy(&reader->words[reader->bytes / 4 - 1], &reader->word, 4);
    return EDGEMP_FRAME_PENDING;
}

size_t edgemp_frame_length(const edgemp_frame_reader *reader) { return reader->bytes / 4 - 1; }

uint32_t edgemp_frame_word(const edgemp_frame_reader *reader, size_t index) {
    uint32_t word;
    memcpy(&word, &reader->words[index], 4);
    return word;
}

/* With the port inlined into a loop, GCC 12 at -O3 -flto repeats the loop's last store to the UART. */
__attribute__((noinline)) static void put(uint8_t byte) { edgemp_port_write(byte); }

static void send_byte(uint8_t byte) {
    sent_crc = crc_update(sent_crc, byte);
    if (byte == START || byte == END || byte == ESCAPE) {
        put(ESCAPE);
        byte ^= ESCAPE_FLIP;
    }
    put(byte);
}

void edgemp_frame_begin(void) {
    sent_crc = CRC_INITIAL;
    put(START);
}

void edgemp_frame_send_word(uint32_t word) {
    for (int shift = 0; shift < 32; shift += 8) send_byte((uint8_t)(word >> shift));
}

void edgemp_frame_send_floats(const float *values, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        uint32_t bits;
        memcpy(&bits, &values[i], 4);
        edgemp_frame_send_word(bits);
    }
}

void edgemp_frame_send_text(const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i) send_byte(*text ? (uint8_t)*text++ : 0u);
}

void edgemp_frame_end(void) {
    edgemp_frame_send_word(~sent_crc);
    put(END);
}
