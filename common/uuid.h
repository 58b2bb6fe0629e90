// A card's UUID as CUDA gives it (16 bytes) and as NVML does ("GPU-" or "MIG-", then 8-4-4-4-12).
#pragma once

#include "cuda_abi.h"

enum { UUID_TEXT_BYTES = sizeof "GPU-00000000-0000-0000-0000-000000000000" };

void uuid_format(const CUuuid *uuid, const char prefix[static 3],
                 char text[static UUID_TEXT_BYTES]);
bool uuid_parse(const char *text, CUuuid *uuid);
