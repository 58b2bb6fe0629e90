// vgpud-probe: measures what the controller assumes of a card, for `vgpud doctor`.
// It wants the card to itself, and prints a line of JSON for each figure.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

enum { CALLS = 200, ROUNDS = 9, MOST_QUEUED = 8192 };
#define RIVAL_KERNEL_NS (50 * MS)

static CUfunction spin;
static CUstream streams[2];
static CUevent events[2];

static void say(const char *name, double value) { printf("{\"%s\": %.3f}\n", name, value); }

static void launch(int stream, int64_t ns) {
    MUST(launch_spin(spin, streams[stream], (uint64_t)ns));
}

static void start_up(void) {
    open_device(0);
    spin = load_kernel("spin");
    for (int i = 0; i < 2; i++) {
        MUST(cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING));
        MUST(cuEventCreate(&events[i], 0));
    }
    launch(0, US); // the first loads the code
    MUST(cuCtxSynchronize());
}

static int by_value(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

static double median_of(double (*measure)(void)) {
    double values[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        values[i] = measure();
        MUST(cuCtxSynchronize());
    }
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

static double us_since(int64_t began) { return (double)(now_ns() - began) / US; }

// The time between two events around some kernels, as the shim would take it.
static double timed_us(int kernels, int64_t ns, bool with_events) {
    launch(0, 5 * MS); // so that all is queued before any of it runs
    MUST(cuEventRecord(events[0], streams[0]));
    for (int i = 0; i < kernels; i++) {
        launch(0, ns);
        if (with_events) MUST(cuEventRecord(events[1], streams[0]));
    }
    MUST(cuEventRecord(events[1], streams[0]));
    MUST(cuCtxSynchronize());
    float ms;
    MUST(cuEventElapsedTime(&ms, events[0], events[1]));
    return 1000.0 * ms;
}

static double launch_us(void) {
    int64_t began = now_ns();
    for (int i = 0; i < CALLS; i++) launch(0, US);
    return us_since(began) / (double)CALLS;
}

static double event_host_us(void) {
    int64_t began = now_ns();
    for (int i = 0; i < CALLS; i++) MUST(cuEventRecord(events[0], streams[0]));
    return us_since(began) / (double)CALLS;
}

static double event_gpu_us(void) {
    return (timed_us(CALLS, 10 * US, true) - timed_us(CALLS, 10 * US, false)) / (double)CALLS;
}

static double two_streams(void) {
    int64_t began = now_ns();
    launch(0, 20 * MS);
    launch(1, 20 * MS);
    MUST(cuCtxSynchronize());
    return us_since(began) / 20000;
}

static double queue_depth(void) {
    int count = 0;
    launch(0, 400 * MS);
    for (int64_t before = now_ns(); count < MOST_QUEUED; count++, before = now_ns()) {
        launch(0, US);
        if (now_ns() - before > 100 * MS) break;
    }
    MUST(cuCtxSynchronize());
    return count + 1;
}

static double request_us(void) {
    int64_t began = now_ns();
    launch(0, 10 * US);
    MUST(cuCtxSynchronize());
    return us_since(began);
}

static double contended(void) { return timed_us(1, 100 * MS, false) / 100000; }

// It counts its kernels in `done`, from when it is told to begin.
static _Noreturn void be_rival(_Atomic int64_t *done) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (*done < 0) nap(MS);
    start_up();
    for (int turn = 0;; turn ^= 1) { // one kernel ahead, so that it never runs dry
        launch(0, RIVAL_KERNEL_NS);
        MUST(cuEventRecord(events[turn], streams[0]));
        MUST(cuEventSynchronize(events[turn ^ 1]));
        ++*done;
    }
}

static void await_rival(_Atomic int64_t *done, pid_t rival) {
    for (int64_t seen = *done; *done == seen; nap(100 * US))
        if (waitpid(rival, NULL, WNOHANG)) exit(1);
}

// If a context that runs dry kept the rest of its turn, the rival would get half.
static double dry_percent(_Atomic int64_t *done, pid_t rival) {
    await_rival(done, rival);
    int64_t began = now_ns(), until = *done + 10;
    while (*done < until) request_us();
    return 100.0 * 10 * RIVAL_KERNEL_NS / (double)(now_ns() - began);
}

int main(void) {
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    _Atomic int64_t *done =
        mmap(NULL, sizeof *done, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (done == MAP_FAILED) return 1;
    *done = -1;
    pid_t rival = fork(); // before cuInit, after which a child can't use CUDA
    if (rival < 0) return 1;
    if (!rival) be_rival(done);

    start_up();
    say("launch_us", median_of(launch_us));
    say("event_host_us", median_of(event_host_us));
    say("event_gpu_us", median_of(event_gpu_us));
    say("two_streams", median_of(two_streams));
    say("queue_depth", queue_depth());

    *done = 0;
    await_rival(done, rival);
    double slice_us = median_of(request_us), stretch = median_of(contended);
    say("slice_us", slice_us);
    say("contended", stretch);
    say("switch_us", (stretch - 2) * slice_us / 2);
    say("dry_percent", dry_percent(done, rival));
    kill(rival, SIGKILL);
    waitpid(rival, NULL, 0);
    return 0;
}
