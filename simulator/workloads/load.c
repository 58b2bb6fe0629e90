// vgpud-load: a program that wants all the GPU time it can get, in a chosen shape.
//
// It takes its memory, prints one line of JSON, and then repeats a step: some kernels spread over
// some streams, perhaps as a graph, perhaps followed by a sync and a pause on the host.
#include <inttypes.h>
#include <string.h>

#include "spin.h"

enum { MAX_STREAMS = 16 };
#define BLOCK_BYTES (64 * MIB)

static uint64_t seconds = 10, memory_mib, kernel_us = 1000, kernels = 1, streams = 1, graph, sync,
                pause_us;

static const struct {
    const char *name, *meaning;
    uint64_t *value;
} OPTIONS[] = {
    {"--seconds", "how long to run", &seconds},
    {"--memory-mib", "memory to ask for; it keeps what it gets", &memory_mib},
    {"--kernel-us", "the length of a kernel", &kernel_us},
    {"--kernels", "kernels in a step", &kernels},
    {"--streams", "streams to spread them over, up to 16", &streams},
    {"--graph", "1 to capture the step once and replay it", &graph},
    {"--sync", "1 to wait for the GPU after each step", &sync},
    {"--pause-us", "host time after each step", &pause_us},
};

static bool set_option(const char *name, const char *text) {
    for (size_t i = 0; i < COUNT_OF(OPTIONS) && text; i++) {
        if (strcmp(name, OPTIONS[i].name) != 0) continue;
        char *end;
        *OPTIONS[i].value = strtoull(text, &end, 10);
        return *text >= '0' && *text <= '9' && !*end && streams >= 1 && streams <= MAX_STREAMS;
    }
    return false;
}

static int usage(const char *wrong) {
    (void)fprintf(stderr, "vgpud-load: can't use %s. Each option takes a whole number:\n", wrong);
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        (void)fprintf(stderr, "  %-13s %s\n", OPTIONS[i].name, OPTIONS[i].meaning);
    return 2;
}

static void take_memory(void) {
    uint64_t wanted = memory_mib * MIB, held = 0;
    CUresult result = CUDA_SUCCESS;
    while (held < wanted && result != CUDA_ERROR_OUT_OF_MEMORY) {
        CUdeviceptr address;
        uint64_t bytes = MIN(BLOCK_BYTES, wanted - held);
        result = cuMemAlloc_v2(&address, bytes);
        if (result == CUDA_ERROR_OUT_OF_MEMORY) continue;
        must_succeed(result, "cuMemAlloc");
        held += bytes;
    }
    size_t free_bytes, total_bytes;
    MUST(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    printf("{\"held_bytes\": %" PRIu64 ", \"refused\": %s, \"total_bytes\": %zu}\n", held,
           held < wanted ? "true" : "false", total_bytes);
    (void)fflush(stdout);
}

static void launch_step(CUfunction spin, const CUstream *queues, uint64_t count) {
    for (uint64_t i = 0; i < kernels; i++)
        MUST(launch_spin(spin, queues[i % count], kernel_us * US));
}

static CUgraphExec capture_step(CUfunction spin, CUstream stream) {
    CUgraph captured;
    CUgraphExec executable;
    MUST(cuStreamBeginCapture_v2(stream, CU_CAPTURE_MODE_GLOBAL));
    launch_step(spin, &stream, 1);
    MUST(cuStreamEndCapture(stream, &captured));
    MUST(cuGraphInstantiateWithFlags(&executable, captured, 0));
    return executable;
}

int main(int count, char **words) {
    for (int i = 1; i < count; i += 2)
        if (!set_option(words[i], words[i + 1])) return usage(words[i]);

    open_first_device();
    CUfunction spin = load_spin();
    CUstream queues[MAX_STREAMS] = {0};
    for (uint64_t i = 0; i < streams; i++) MUST(cuStreamCreate(&queues[i], CU_STREAM_NON_BLOCKING));
    CUgraphExec executable = graph ? capture_step(spin, queues[0]) : NULL;
    take_memory();

    for (int64_t until = now_ns() + (int64_t)seconds * SECOND; now_ns() < until;) {
        if (executable)
            MUST(cuGraphLaunch(executable, queues[0]));
        else
            launch_step(spin, queues, streams);
        if (sync) MUST(cuCtxSynchronize());
        if (pause_us) nap((int64_t)pause_us * US);
    }
    MUST(cuCtxSynchronize());
    return 0;
}
