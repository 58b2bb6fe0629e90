// The simulated libnvidia-ml's state within one process.
#pragma once

#include "engine/engine.h"
#include "nvml_abi.h"

extern struct engine engine;

#define CHECK(condition, error)           \
    do {                                  \
        if (!(condition)) return (error); \
    } while (0)
#define VALID(condition) CHECK(condition, NVML_ERROR_INVALID_ARGUMENT)

// Checks a handle and gives its card. Like the real library, it may hang or find the card gone.
nvmlReturn find_card(nvmlDevice device, int *card);

#define ENTER_CARD(card, device)                           \
    int card;                                              \
    nvmlReturn card##_status = find_card(device, &(card)); \
    CHECK(card##_status == NVML_SUCCESS, card##_status)
