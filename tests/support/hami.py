"""Cache files as each release of HAMi's library writes them."""

import struct

# File size, version, and the offsets of: the device count, the slots, proc_num and the priority.
# Then within a slot: its size, its status, and the first memory and utilization records with their
# strides.
LAYOUTS = {
    "L0": (280393, None, 48, 1848, 280376, 280388, 272, 264, (8, 8), None),
    "L1": (804681, None, 48, 1848, 804664, 804676, 784, 776, (8, 40), None),
    "L2": (1197897, None, 48, 1848, 1197880, 1197892, 1168, 1160, (8, 40), (776, 24)),
    "L3": (2008953, (1, 1), 56, 1856, 2008896, 2008908, 1960, 1928, (8, 64), (1160, 48)),
    "L4": (2008985, (1, 1), 88, 1888, 2008928, 2008940, 1960, 1936, (16, 64), (1168, 48)),
    "L5": (2008953, (1, 2), 56, 1856, 2008896, 2008908, 1960, 1928, (8, 64), (1160, 48)),
}


def cache(layout, devices, processes, priority=1):
    """A device is (uuid, limit, cores), and a process (pid, status, device, bytes, percent)."""
    size, version, count_at, slots_at, span_at, priority_at, *slot = LAYOUTS[layout]
    slot_bytes, status_at, memory, utilization = slot
    content = bytearray(size)

    def put(form, offset, *values):
        struct.pack_into("<" + form, content, offset, *values)

    put("iII", 0, 19920718, *(version or (1, 0)))
    put("Q", count_at, sum(bool(uuid) for uuid, _, _ in devices))
    for index, (uuid, limit, cores) in enumerate(devices):
        put("96s", count_at + 8 + 96 * index, uuid.encode())
        put("Q", slots_at - 256 + 8 * index, limit)
        put("Q", slots_at - 128 + 8 * index, cores)
    put("i", span_at, len(processes))
    put("i", priority_at, priority)
    for index, (pid, status, device, count, percent) in enumerate(processes):
        at = slots_at + index * slot_bytes
        put("ii", at, index + 1, pid)
        put("i", at + status_at, status)
        put("Q", at + memory[0] + device * memory[1] + (0 if layout == "L0" else 32), count)
        if utilization:
            put("Q", at + utilization[0] + device * utilization[1] + 16, percent)
    return bytes(content)


def write(root, name, content):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "a.cache").write_bytes(content)
    return root / name / "a.cache"
