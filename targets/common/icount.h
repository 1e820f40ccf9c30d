/* Under `-icount shift=7` each instruction takes 128 ns of emulated time, so any timer counts instructions.
 * From 16 MHz up an instruction is over two ticks, and the count rounds to the exact number. */
#define TICKS_PER_INSTRUCTION(timer_mhz) ((timer_mhz) * 0.128f)
