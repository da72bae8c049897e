/* Checks and times a kernel from a process that never loads it.
 *
 * Usage: judge A_FLOATS B_FLOATS OUT_FLOATS OPERATIONS
 * Each kernel lives in a worker process, which is stopped except while it is on the clock. All use the same
 * buffers, which are filled anew for each. A worker cannot start a thread, a process or a timer, or write to a file.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __aarch64__
#define ARCH AUDIT_ARCH_AARCH64
#else
#define ARCH AUDIT_ARCH_X86_64
#endif
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define ROUNDS 21
#define TOLERANCE 2e-5f /* of the largest expected value */
#define ALIGNED(floats) (((floats) + 15) / 16 * 16)

typedef void Kernel(const float *, const float *, float *);
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef struct { pid_t pid; double seconds[ROUNDS]; } Worker;
enum { REFERENCE, MEMORY, ARITHMETIC, WARMER, EXPERT, CANDIDATE, WORKERS };
static long b_at, out_at, outputs, operations;
static float *memory; /* shared with the workers: a, b and out */

/* The two roofs: the time to touch every value once, and to do the arithmetic at the core's peak. */
static void memory_roof(const float *a, const float *b, float *out) {
    Vector sums[4] = {0};
    for (long i = 0; i + 4 <= out_at / LANES; i += 4)
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) sums[j] += ((const Vector *)a)[i + j];
    memset(out, 0, 4 * outputs);
    *out = (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

static void arithmetic_roof(const float *a, const float *b, float *out) {
    Vector sums[10], x = *(const Vector *)b;
    memcpy(sums, a, sizeof sums);
    for (long i = 0; i < operations / (10 * LANES); i++)
#pragma GCC unroll 10
        for (int j = 0; j < 10; j++) sums[j] = sums[j] * x + x;
    memcpy(out, sums, sizeof sums);
}

static void fail(const char *reason) { /* not the candidate's fault */
    perror(reason);
    exit(3);
}

static void reject(const char *reason) {
    printf("rejected: %s\n", reason);
    exit(0);
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##action)
#define ALLOW(name) IF(SYS_##name, 1), RETURN(ALLOW)

static void work(const char *library, Kernel *kernel) {
    pid_t self = getpid();
    struct sock_filter rules[] = {
        LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCH, 1, 0), RETURN(KILL), LOAD(nr),
        ALLOW(openat), ALLOW(read), ALLOW(pread64), ALLOW(fstat), ALLOW(newfstatat), ALLOW(close), ALLOW(getcwd),
        ALLOW(mmap), ALLOW(munmap), ALLOW(mprotect), ALLOW(brk), ALLOW(getpid), ALLOW(exit_group),
        IF(SYS_kill, 3), LOAD(args[0]), IF(self, 1), RETURN(ALLOW), RETURN(ERRNO | EPERM),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (setrlimit(RLIMIT_CPU, &(struct rlimit){10, 10}) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        fail("seccomp");
    void *loaded = library ? dlopen(library, RTLD_NOW) : NULL;
    if (!kernel && !(loaded && (kernel = dlsym(loaded, "kernel")))) _exit(1);
    for (;;) {
        kill(self, SIGSTOP);
        kernel(memory, memory + b_at, memory + out_at);
    }
}

static int stops(Worker *worker) {
    int status;
    return waitpid(worker->pid, &status, WUNTRACED) == worker->pid && WIFSTOPPED(status);
}

static int start(Worker *worker, const char *library, Kernel *kernel) {
    if ((worker->pid = fork()) < 0) fail("fork");
    if (!worker->pid) work(library, kernel);
    return stops(worker) && !(library && unlink(library));
}

static double processor_time(Worker *worker) {
    clockid_t clock;
    struct timespec now;
    if (clock_getcpuclockid(worker->pid, &clock) || clock_gettime(clock, &now)) fail("clock");
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static int run(Worker *worker, const float *inputs, int round) {
    memcpy(memory, inputs, 4 * out_at);
    memset(memory + out_at, 0xff, 4 * outputs); /* NaN */
    double before = processor_time(worker);
    if (kill(worker->pid, SIGCONT) || !stops(worker)) return 0;
    worker->seconds[round] = processor_time(worker) - before;
    return 1;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(Worker *worker) {
    qsort(worker->seconds, ROUNDS, sizeof(double), ascending);
    return worker->seconds[ROUNDS / 2];
}

static int agrees(const float *expected) {
    float largest = 0;
    for (long i = 0; i < outputs; i++) largest = fmaxf(largest, fabsf(expected[i]));
    for (long i = 0; i < outputs; i++)
        if (!(fabsf(memory[out_at + i] - expected[i]) <= TOLERANCE * largest)) return 0;
    return 1;
}

int main(int count, char **words) {
    b_at = ALIGNED(atol(words[1])), out_at = b_at + ALIGNED(atol(words[2]));
    outputs = atol(words[3]), operations = atol(words[4]);
    cpu_set_t core; /* on one core, a worker's time has been booked whenever the judge runs */
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    if (sched_setaffinity(0, sizeof core, &core) || prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)) fail("prctl");
    memory = mmap(NULL, 4 * (out_at + outputs + 10 * LANES), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("mmap");
    Worker w[WORKERS];
    if (!start(w + REFERENCE, "./reference.so", NULL) || !start(w + EXPERT, "./expert.so", NULL) ||
        !start(w + WARMER, "./warmer.so", NULL) || !start(w + MEMORY, NULL, memory_roof) ||
        !start(w + ARITHMETIC, NULL, arithmetic_roof))
        fail("a trusted worker did not start");
    puts("ready");
    fflush(stdout);
    if (!start(w + CANDIDATE, "./candidate.so", NULL)) reject("it did not load, or defines no function named kernel");

    float *inputs = malloc(4 * out_at), *expected = malloc(4 * outputs); /* after the forks, so no worker has them */
    for (int round = 0; round < ROUNDS; round++) {
        unsigned long state;
        if (!inputs || !expected || getrandom(&state, sizeof state, 0) != sizeof state) fail("getrandom");
        for (long i = 0; i < out_at; i++) {
            state = state * 6364136223846793005ul + 1442695040888963407ul;
            inputs[i] = (int)(state >> 32) * 0x1p-31f;
        }
        if (!run(w + REFERENCE, inputs, round)) fail("the reference died");
        memcpy(expected, memory + out_at, 4 * outputs);
        for (int i = WARMER; i <= EXPERT; i++) /* the expert, like the candidate, follows a copy of the expert */
            if (!run(w + i, inputs, round) || !agrees(expected)) fail("the expert is wrong");
        if (!run(w + CANDIDATE, inputs, round)) reject("it crashed, exited or ran for too long");
        if (!agrees(expected)) reject("its output is wrong");
        for (int i = 0; i < 4; i++)
            if (!run(w + (i < 2 ? MEMORY : ARITHMETIC), inputs, round)) fail("a probe died");
    }
    double roofline = fmax(median(w + MEMORY), median(w + ARITHMETIC));
    printf("%g %g %g\n", median(w + CANDIDATE), median(w + EXPERT), roofline);
}
