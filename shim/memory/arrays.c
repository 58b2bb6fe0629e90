#include "memory/arrays.h"

// Formats that fix an element's size themselves, as runs of CUarray_format values.
static const struct {
    uint8_t first, last, bits;
} PACKED[] = {
    {0x50, 0x50, 32}, {0x51, 0x51, 16}, {0x52, 0x52, 32}, // 10-10-10-2 and packed video
    {0x53, 0x53, 12}, {0x54, 0x54, 24}, {0x55, 0x55, 16}, {0x56, 0x56, 32}, // semi-planar video
    {0x57, 0x57, 24}, {0x58, 0x58, 48}, {0x59, 0x59, 12}, {0x5a, 0x5a, 24},
    {0x5b, 0x5b, 16}, {0x5c, 0x5c, 32}, // planar video
    {0x5d, 0x5d, 24}, {0x5e, 0x5e, 48}, {0x91, 0x92, 4},  {0x93, 0x96, 8},
    {0x97, 0x98, 4},  {0x99, 0x9e, 8},                                      // BC1 to BC7
    {0x9f, 0xa1, 24}, {0xa2, 0xa2, 16}, {0xa3, 0xa4, 32}, {0xa5, 0xa5, 16}, // P010 to YUY2
    {0xa6, 0xa9, 32}, {0xb0, 0xb0, 12}, {0xb1, 0xb1, 64}, {0xb2, 0xb2, 24}, // Y210 to Y444
    {0xb3, 0xb3, 48}, {0xb4, 0xb4, 24}, {0xb5, 0xb5, 48},
};

enum { FIRST_NORMALIZED = 0xc0, LAST_NORMALIZED = 0xcb, WIDEST_BITS = 128 };

static uint64_t element_bits(int format, unsigned channels) {
    if (format == 0x01 || format == 0x08) return UINT64_C(8) * channels;
    if (format == 0x02 || format == 0x09 || format == 0x10) return UINT64_C(16) * channels;
    if (format == 0x03 || format == 0x0a || format == 0x20) return UINT64_C(32) * channels;
    if (format >= FIRST_NORMALIZED && format <= LAST_NORMALIZED) { // 8 or 16 bits, times 1, 2 or 4
        int index = (format - FIRST_NORMALIZED) % 6;
        return UINT64_C(8) << (index / 3 + index % 3);
    }
    for (size_t i = 0; i < COUNT_OF(PACKED); i++)
        if (format >= PACKED[i].first && format <= PACKED[i].last) return PACKED[i].bits;
    return WIDEST_BITS; // a newer format must not be a way past the limit
}

uint64_t array_bytes(CUarray3DDescriptor shape, unsigned levels) {
    if (!shape.width || shape.flags & (CU_ARRAY_SPARSE | CU_ARRAY_DEFERRED)) return 0;
    uint64_t bits = element_bits(shape.format, shape.channels);
    uint64_t width = shape.width, height = MAX(shape.height, 1), depth = MAX(shape.depth, 1);
    uint64_t layers = 1;
    if (shape.flags & (CU_ARRAY_LAYERED | CU_ARRAY_CUBEMAP)) { // these do not shrink with the level
        layers = depth;
        depth = 1;
    }
    uint64_t total = 0;
    for (unsigned level = 0; level < MAX(levels, 1); level++) {
        uint64_t elements =
            saturating_mul(saturating_mul(width, height), saturating_mul(depth, layers));
        total = saturating_add(total, round_up(saturating_mul(elements, bits), 8) / 8);
        if (width == 1 && height == 1 && depth == 1) break;
        width = MAX(width / 2, 1), height = MAX(height / 2, 1), depth = MAX(depth / 2, 1);
    }
    return total;
}
