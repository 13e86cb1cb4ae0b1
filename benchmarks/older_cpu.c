/* Make a process see an older x86 CPU, so that every library picks the kernels that it would pick there.
 *
 *     cc -shared -fPIC -o older_cpu.so benchmarks/older_cpu.c
 *     OLDER_CPU=avx2 LD_PRELOAD=./older_cpu.so python benchmarks/vit_inference.py FOLDER
 *
 * OLDER_CPU is `vnni` (AVX-512 with VNNI, without bf16 or AMX) or `avx2`. PyTorch and OpenVINO can be capped by
 * variables, but ONNX Runtime cannot. So this makes the CPUID instruction fault, and answers it with fewer features.
 * It needs Linux and a CPU with the `cpuid_fault` flag. Caches and clock speed stay those of the real CPU.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(index) (1u << (index))

static int hides_avx512;

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer_cpuid(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *instruction = (const unsigned char *)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || instruction[0] != 0x0f || instruction[1] != 0xa2) {
        signal(signal_number, SIG_DFL); /* a real fault, which now happens again and ends the process */
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        edx &= ~(BIT(22) | BIT(23) | BIT(24) | BIT(25)); /* AMX, and AVX-512's float16 */
        if (hides_avx512) {
            ebx &= ~(BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31));
            ecx &= ~(BIT(1) | BIT(6) | BIT(11) | BIT(12) | BIT(14));
            edx &= ~(BIT(2) | BIT(3) | BIT(8));
        }
    }
    if (leaf == 7 && subleaf == 1) {
        eax = edx = 0; /* bf16, the 256-bit VNNI, and all that is newer */
    }
    registers[REG_RAX] = eax;
    registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx;
    registers[REG_RDX] = edx;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    const char *kind = getenv("OLDER_CPU");
    if (kind == NULL || (strcmp(kind, "avx2") != 0 && strcmp(kind, "vnni") != 0)) {
        fputs("OLDER_CPU must be avx2 or vnni\n", stderr);
        exit(1);
    }
    hides_avx512 = strcmp(kind, "avx2") == 0;
    struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    if (allow_cpuid(0) != 0) {
        perror("CPUID cannot be made to fault here");
        exit(1);
    }
}
