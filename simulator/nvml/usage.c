// Memory, utilization and processes, as coarsely as the real library reports them.
#include <string.h>

#include "sim.h"

// The count that real drivers ask room for, however few samples there are.
enum { SAMPLE_CAPACITY = 100 };

static struct machine *look(void) {
    engine_lock(&engine);
    engine_advance(&engine);
    engine_reap(&engine);
    return engine.machine;
}

static unsigned shown_pid(int64_t pid) {
    return (unsigned)(pid + engine.machine->settings.nvml_pid_offset);
}

nvmlReturn nvmlDeviceGetMemoryInfo(nvmlDevice device, nvmlMemory *memory) {
    ENTER_CARD(card, device);
    VALID(memory);
    const struct machine *machine = look();
    memory->total = (uint64_t)machine->settings.memory_bytes;
    memory->free = card_free_bytes(machine, card);
    memory->used = memory->total - memory->free;
    engine_unlock(&engine);
    return NVML_SUCCESS;
}

nvmlReturn nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, nvmlMemory_v2 *memory) {
    nvmlMemory whole;
    nvmlReturn status = nvmlDeviceGetMemoryInfo(device, &whole);
    CHECK(status == NVML_SUCCESS, status);
    VALID(memory);
    CHECK(memory->version == NVML_STRUCT_VERSION(nvmlMemory_v2, 2),
          NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    memory->total = whole.total;
    memory->reserved = (uint64_t)engine.machine->settings.reserved_bytes;
    memory->free = whole.free;
    memory->used = whole.used - memory->reserved;
    return NVML_SUCCESS;
}

nvmlReturn nvmlDeviceGetUtilizationRates(nvmlDevice device, nvmlUtilization *utilization) {
    ENTER_CARD(index, device);
    VALID(utilization);
    const struct card *card = &look()->cards[index];
    const struct sample *latest =
        &card->samples[(card->sample_count + SAMPLE_RING - 1) % SAMPLE_RING];
    *utilization = (nvmlUtilization){.gpu = latest->busy_percent};
    engine_unlock(&engine);
    return NVML_SUCCESS;
}

// Each period goes wholly to its one pid; the answer is the mean over the periods asked for.
static unsigned summarize(const struct card *card, uint64_t since_us, nvmlProcessSample *found) {
    // Fixed, so that a timestamp handed back names the same sample.
    static int64_t epoch_ns;
    if (!epoch_ns) epoch_ns = read_clock(CLOCK_REALTIME) - now_ns();
    unsigned count = 0, periods = 0;
    for (uint64_t i = saturating_sub(card->sample_count, SAMPLE_RING); i < card->sample_count;
         i++) {
        const struct sample *sample = &card->samples[i % SAMPLE_RING];
        uint64_t time_us = (uint64_t)((sample->time_ns + epoch_ns) / US);
        if (time_us <= since_us) continue;
        periods++;
        if (!sample->busy_percent) continue;
        unsigned at = 0;
        while (at < count && found[at].pid != shown_pid(sample->pid)) at++;
        if (at == count) found[count++] = (nvmlProcessSample){.pid = shown_pid(sample->pid)};
        found[at].timestamp_us = time_us;
        found[at].sm += sample->busy_percent;
    }
    for (unsigned i = 0; i < count; i++) found[i].sm /= periods;
    return count;
}

nvmlReturn nvmlDeviceGetProcessUtilization(nvmlDevice device, nvmlProcessSample *samples,
                                           unsigned *count, uint64_t since_us) {
    ENTER_CARD(card, device);
    VALID(count);
    nvmlProcessSample found[SAMPLE_RING];
    unsigned found_count = summarize(&look()->cards[card], since_us, found);
    engine_unlock(&engine);
    if (!samples || *count < found_count) {
        *count = SAMPLE_CAPACITY;
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    CHECK(found_count, NVML_ERROR_NOT_FOUND);
    memcpy(samples, found, found_count * sizeof *found);
    *count = found_count;
    return NVML_SUCCESS;
}

static nvmlReturn list_processes(nvmlDevice device, unsigned *count, void *entries,
                                 size_t entry_bytes) {
    ENTER_CARD(card, device);
    VALID(count && (entries || !*count));
    if (engine.machine->settings.process_list_ns) nap(engine.machine->settings.process_list_ns);
    const struct machine *machine = look();
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < machine->process_span; i++) {
        const struct process *process = &machine->processes[i];
        if (!process->alive || !process->cards[card].memory_bytes) continue;
        nvmlProcess_v2 entry = {shown_pid(process->pid), process->cards[card].memory_bytes,
                                UINT_MAX, UINT_MAX};
        if (*count < room) memcpy((char *)entries + *count * entry_bytes, &entry, entry_bytes);
        ++*count;
    }
    engine_unlock(&engine);
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn nvmlDeviceGetComputeRunningProcesses(nvmlDevice device, unsigned *count,
                                                nvmlProcess *processes) {
    return list_processes(device, count, processes, sizeof *processes);
}

nvmlReturn nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice device, unsigned *count,
                                                   nvmlProcess_v2 *processes) {
    return list_processes(device, count, processes, sizeof *processes);
}

nvmlReturn nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice device, unsigned *count,
                                                   nvmlProcess_v2 *processes) {
    return list_processes(device, count, processes, sizeof *processes);
}
