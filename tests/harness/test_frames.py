import random

from edgemp.harness.frames import END, ESCAPE, START, Decoder, encode


def test_the_wire_format_is_fixed():
    # The CRC-32 of "1234" is 0x9be3e0a3.
    assert encode(b"1234") == b"\xc1" + b"1234" + b"\xa3\xe0\xe3\x9b" + b"\xc0"
    assert encode(START + END + ESCAPE + b"a").startswith(b"\xc1\xdb\xe1\xdb\xe0\xdb\xfba")


def test_frames_survive_chatter_and_any_split():
    generator = random.Random(0)
    contents = [bytes(generator.choices(START + END + ESCAPE + b"\n\0\xe1", k=4 * n)) for n in range(1, 30)]
    stream = b"".join("boot é\r\n".encode() + encode(content) for content in contents)
    for size in (1, 2, 7, len(stream)):
        decoder = Decoder()
        pieces = (stream[start : start + size] for start in range(0, len(stream), size))
        assert [frame for piece in pieces for frame in decoder.feed(piece)] == contents


def test_no_flipped_bit_passes_and_the_next_frame_does():
    frame = encode(b"ab" + END + ESCAPE + b"efgh")
    for bit in range(8 * len(frame)):
        spoiled = bytearray(frame)
        spoiled[bit // 8] ^= 1 << bit % 8
        assert [found for found in Decoder().feed(bytes(spoiled) + encode(b"next")) if found] == [b"next"]
