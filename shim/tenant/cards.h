// Which of the policy's cards a driver's device is. CUDA's ordinals, NVML's indexes and the
// policy's rows are three numberings; only the UUID joins them.
#pragma once

#include "memory_abi.h"
#include "nvml_abi.h"

enum {
    CARD_FOREIGN = -1, // a real card that is not the tenant's
    CARD_INVALID = -2, // the driver does not know the device, and will say so itself
};

int card_of_device(CUdevice device);
// Host memory is CARD_INVALID.
int card_of_location(CUmemLocation location);
int card_of_nvml_device(nvmlDevice device);

// For a card that card_of_device has given.
CUdevice device_of_card(int card);
bool uuid_of_device(CUdevice device, CUuuid *uuid);

// Says why, once, and gives the error.
CUresult refuse_foreign_card(void);
