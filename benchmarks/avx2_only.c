/* Preloaded, this makes an x86-64 Linux process see a CPU with AVX2, and without AVX-512, VNNI or AMX.
 *
 * ONNX Runtime has no setting for that. The kernel is asked to fault on `cpuid`, and the handler gives the real answer
 * with those bits cleared. Libraries ask only as they start, so no timing includes a fault.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *cause, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (cause->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) {
        b &= ~0xdc230000u; /* AVX-512 F, DQ, IFMA, PF, ER, CD, BW and VL */
        c &= ~0x00005842u; /* VBMI, VBMI2, VNNI, BITALG and VPOPCNTDQ */
        d &= ~0x03c0010cu; /* the rest of AVX-512, and AMX */
    } else if (leaf == 7 && part == 1) {
        a = d = 0; /* AVX-VNNI, bfloat16 and AVX10 */
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0) != 0) {
        perror("this CPU or kernel cannot fault on cpuid");
        exit(1);
    }
}
