// The size of an array, which the driver does not tell. Its padding is found as hidden memory.
#pragma once

#include "memory_abi.h"

uint64_t array_bytes(CUarray3DDescriptor shape, unsigned levels);
