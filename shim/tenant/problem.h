// Why a process gets no GPU, in the words that its user will read.
#pragma once

#include <stdio.h>

struct problem {
    char text[768];
};

#define COMPLAIN(problem, ...) ((void)snprintf((problem)->text, sizeof(problem)->text, __VA_ARGS__))
