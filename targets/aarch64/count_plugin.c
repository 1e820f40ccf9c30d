/* A QEMU plugin that counts instructions. In user mode the guest shares QEMU's file descriptors, so the count
 * reaches it through a pipe, which is filled just as the guest goes to read COUNTER_FD. */
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

/* Debian ships no qemu-plugin.h. These are the few calls that are needed. */
typedef uint64_t plugin_id;
struct block;
size_t qemu_plugin_tb_n_insns(const struct block *);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(plugin_id, void (*)(plugin_id, unsigned, int64_t, uint64_t));
extern void qemu_plugin_scoreboard_new(void) __attribute__((weak));

enum { GUEST_READ = 63 };

int qemu_plugin_version = 1;
static uint32_t instructions;
static int pipe_ends[2];

/* QEMU 9, which brought scoreboards, refuses version 1. */
__attribute__((constructor)) static void choose_version(void) {
    if (qemu_plugin_scoreboard_new) qemu_plugin_version = 2;
}

static void on_execute(unsigned cpu, void *length) { instructions += (uint32_t)(uintptr_t)length; }

static void on_translate(plugin_id id, struct block *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void on_syscall(plugin_id id, unsigned cpu, int64_t number, uint64_t descriptor) {
    if (number != GUEST_READ || descriptor != COUNTER_FD) return;
    if (write(pipe_ends[1], &instructions, sizeof instructions) != sizeof instructions) abort();
}

int qemu_plugin_install(plugin_id id, const void *info, int argc, char **argv) {
    if (pipe(pipe_ends) != 0 || dup2(pipe_ends[0], COUNTER_FD) < 0) return -1;
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    return 0;
}
