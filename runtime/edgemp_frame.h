/* Frames of 32-bit words over a byte stream.
 *
 * On the wire: START, the words, their CRC-32, END. Words go low byte first. A byte that equals START, END or
 * ESCAPE is sent as ESCAPE and the byte with bit 5 flipped. Bytes between frames are ignored. */
#ifndef EDGEMP_FRAME_H
#define EDGEMP_FRAME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    float *words; /* Typed as floats so that the model can read them in place. Others go through edgemp_frame_word. */
    size_t capacity; /* In words, with one for the checksum. */
    size_t bytes;
    uint32_t word, crc;
    bool open, escaped;
} edgemp_frame_reader;

typedef enum { EDGEMP_FRAME_PENDING, EDGEMP_FRAME_COMPLETE, EDGEMP_FRAME_DAMAGED } edgemp_frame_state;

/* Take one byte. A complete frame stays readable until the next call. */
edgemp_frame_state edgemp_frame_receive(edgemp_frame_reader *reader, uint8_t byte);
/* The number of words in a complete frame, without its checksum. */
size_t edgemp_frame_length(const edgemp_frame_reader *reader);
uint32_t edgemp_frame_word(const edgemp_frame_reader *reader, size_t index);

void edgemp_frame_begin(void);
void edgemp_frame_send_word(uint32_t word);
void edgemp_frame_send_floats(const float *values, size_t count);
/* Exactly `bytes` bytes, a multiple of four: `text`, cut or padded with zeros. */
void edgemp_frame_send_text(const char *text, size_t bytes);
void edgemp_frame_end(void);

#endif
