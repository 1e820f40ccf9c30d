/* Give static variables their first values, from the symbols in sections.ld. */
#include <stdint.h>
#include <string.h>

extern char data_start[], data_end[], data_image[], bss_start[], bss_end[], stack_top[];

static void memory_start(void) {
    memcpy(data_start, data_image, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(bss_start, 0, (uintptr_t)bss_end - (uintptr_t)bss_start);
    __asm__ volatile("" ::: "memory"); /* No compiler can tell that these were the static variables. */
}
