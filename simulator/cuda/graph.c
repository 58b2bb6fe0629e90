// A graph runs as one kernel that lasts as long as all of its nodes.
#include <stdlib.h>

#include "sim.h"

struct CUgraphExec {
    struct child of;
    uint64_t work_ns;
};

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    ENTER();
    VALID(graph && !flags);
    *graph = calloc(1, sizeof **graph);
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER();
    VALID(graph && !graph->destroyed);
    graph->destroyed = true;
    return CUDA_SUCCESS;
}

// Nodes can be counted, but have no handles.
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER();
    VALID(graph && !graph->destroyed && count);
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = NULL;
    *count = graph->nodes;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, uint64_t flags) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    VALID(executable && graph && !graph->destroyed && flags < 16);
    CUgraphExec made = malloc(sizeof *made);
    CHECK(made, CUDA_ERROR_OUT_OF_MEMORY);
    *made = (struct CUgraphExec){.of = child_of(context), .work_ns = graph->work_ns};
    *executable = made;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    VALID(is_live(executable));
    executable->of.destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    ENTER();
    VALID(is_live(executable));
    CUstream stream;
    TRY(find_stream(handle, &stream));
    return submit_kernel(stream, executable->work_ns);
}

CUresult cuGraphLaunch_ptsz(CUgraphExec executable, CUstream stream) {
    return cuGraphLaunch(executable, per_thread(stream));
}
