// When a thread may open its next batch.
#pragma once

#include "context.h"

// Waits until few enough batches are in flight and the tenant is out of debt, and gives the size
// of the new batch. Needs a visit, and no lane's lock.
int pace_open(struct context *context, struct batch *batch);
