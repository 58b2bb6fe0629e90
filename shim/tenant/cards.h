// Which of the policy's cards a driver's device is. CUDA's ordinals, NVML's indexes and the
// policy's rows are three numberings; only the UUID joins them.
#pragma once

#include "cuda_abi.h"
#include "nvml_abi.h"

enum {
    CARD_FOREIGN = -1, // a real card that is not the tenant's
    CARD_INVALID = -2, // the driver does not know the device, and will say so itself
};

bool uuid_of_device(CUdevice device, CUuuid *uuid);
int card_of_device(CUdevice device);
int card_of_nvml_device(nvmlDevice device);
