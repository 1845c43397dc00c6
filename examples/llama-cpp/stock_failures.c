// Faults of stock ggml that gate finds, shown without gate. README.md describes each.
//   cc stock_failures.c -I ggml/include -L build/bin -lggml -lggml-base -lm -o stock_failures
//   LD_LIBRARY_PATH=build/bin ./stock_failures expert_rows CUDA0
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"

typedef struct ggml_tensor tensor;
static ggml_backend_t backend;
static struct ggml_context *ctx;

// Every tensor is allocated and zeroed, so a stray write lands in the next one.
static void allocate(void) { ggml_backend_buffer_clear(ggml_backend_alloc_ctx_tensors(ctx, backend), 0); }

static void fill(tensor *t, float value) {
    int64_t count = ggml_nelements(t);
    float *values = malloc(count * sizeof(float));
    void *packed = malloc(ggml_nbytes(t));
    for (int64_t i = 0; i < count; i++) values[i] = value;
    ggml_quantize_chunk(t->type, values, packed, 0, ggml_nrows(t), t->ne[0], NULL);
    ggml_backend_tensor_set(t, packed, 0, ggml_nbytes(t));
}

static void compute(tensor *result) {
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);
    printf("supports_op: %d\n", ggml_backend_supports_op(backend, result));
    ggml_backend_graph_compute(backend, graph);
}

// Prints `count` values of a result from `first` on, even past its end.
static void show(tensor *t, int first, int count, const char *expected) {
    tensor wider = *t;
    wider.ne[0] = first + count, wider.ne[1] = wider.ne[2] = wider.ne[3] = 1;
    float *values = malloc(count * sizeof(float));
    ggml_backend_tensor_get(&wider, values, first * sizeof(float), count * sizeof(float));
    printf("expected: %s\ngot:     ", expected);
    for (int i = 0; i < count; i++) printf(" %g", t->type == GGML_TYPE_I32 ? ((int *)values)[i] : values[i]);
    printf("\n");
}

static void expert_rows(void) {
    tensor *w = ggml_new_tensor_3d(ctx, GGML_TYPE_Q4_0, 32, 1, 2);
    tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 32, 1, 1);
    tensor *ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 2, 1);
    tensor *y = ggml_mul_mat_id(ctx, w, x, ids);
    allocate();
    fill(w, 1), fill(x, 127);
    ggml_backend_tensor_set(ids, (int[]){1, 0}, 0, 2 * sizeof(int));
    compute(y);
    show(y, 0, 4, "4064 4064, and past the end 0 0");
}

// Every value is 1, so any weighting of them must give 1.
static void capped_attention(int queries, int keys, bool has_mask, float cap) {
    tensor *q = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 64, queries);
    tensor *cache = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 64, keys);
    tensor *mask = has_mask ? ggml_new_tensor_2d(ctx, GGML_TYPE_F16, keys, queries) : NULL;
    tensor *y = ggml_flash_attn_ext(ctx, q, cache, cache, mask, 0.125f, 0, cap);
    allocate();
    fill(cache, 1);
    compute(y);
    show(y, 0, 2, "1 1");
}

static void soft_cap(void) { capped_attention(1, 256, true, 50); }
static void capped_padding(void) { capped_attention(64, 1, false, 5); }

static void transposed_broadcast(void) {
    tensor *a = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 2, 1, 4);
    tensor *columns = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, 2, 2);
    tensor *y = ggml_add(ctx, a, ggml_transpose(ctx, columns));
    allocate();
    ggml_backend_tensor_set(columns, (float[]){1, 2, 3, 4}, 0, 4 * sizeof(float));
    compute(y);
    show(y, 0, 8, "1 2 3 4 1 2 3 4");
}

// These two have just over 2^31 elements, and need up to 18 GB.
static void long_unary(void) {
    tensor *y = ggml_silu(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 4096, 524544));
    allocate();
    compute(y);
    show(y, 0, 2, "0 0");
}

static void long_weights(void) {
    tensor *w = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 4096, 524544);
    tensor *y = ggml_mul_mat(ctx, w, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 4096));
    allocate();
    compute(y);
    show(y, 524542, 2, "0 0");
}

static void integer_rows(void) {
    tensor *table = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 513);
    tensor *y = ggml_get_rows(ctx, table, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1));
    allocate();
    ggml_backend_tensor_set(table, (int[]){7, 8}, 511 * sizeof(int), 2 * sizeof(int));
    compute(y);
    show(y, 511, 2, "7 8");
}

static void long_cumsum(void) {
    tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 4097, 1, 2);
    tensor *y = ggml_cumsum(ctx, ggml_permute(ctx, x, 0, 2, 1, 3));
    allocate();
    float *twos = malloc(ggml_nbytes(x));
    for (int i = 0; i < 2 * 4097; i++) twos[i] = 2;
    ggml_backend_tensor_set(x, twos, 0, ggml_nbytes(x));
    compute(y);
    show(y, 4097, 3, "2 4 6");
}

static void repacked_experts(void) {
    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    ggml_backend_dev_get_extra_bufts_t extra = (ggml_backend_dev_get_extra_bufts_t)
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    struct ggml_context *weights = ggml_init((struct ggml_init_params){1 << 16, NULL, true});
    tensor *w = ggml_new_tensor_3d(weights, GGML_TYPE_Q4_0, 32, 8, 64);
    ggml_backend_alloc_ctx_tensors_from_buft(weights, extra(device)[0]);
    tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 32, 1, 1);
    tensor *y = ggml_mul_mat_id(ctx, w, x, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, 1));
    allocate();
    fill(w, 1), fill(x, 127);
    compute(y);
    show(y, 0, 2, "4064 4064");
}

static void unimplemented(void) {
    tensor *half = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 64, 64), *row = ggml_new_tensor_1d(ctx, GGML_TYPE_F16, 64);
    tensor *single = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 64, 64), *whole = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 64, 64);
    tensor *narrow = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 32, 64);
    tensor *nodes[] = {
        ggml_relu(ctx, half), ggml_silu(ctx, half), ggml_clamp(ctx, half, 0, 1), ggml_concat(ctx, half, half, 0),
        ggml_add(ctx, half, row), ggml_add(ctx, half, ggml_transpose(ctx, half)),
        ggml_sub(ctx, half, half), ggml_mul(ctx, half, half), ggml_div(ctx, half, half),
        ggml_cpy(ctx, single, whole), ggml_cpy(ctx, whole, single),
        ggml_flash_attn_ext(ctx, single, half, narrow, NULL, 1, 0, 0),
    };
    allocate();
    for (size_t i = 0; i < sizeof nodes / sizeof *nodes; i++) {
        int status;
        if (!fork()) compute(nodes[i]), exit(0);
        wait(&status);
        printf("%s %s\n", ggml_op_desc(nodes[i]), status ? "aborts" : "runs");
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } faults[] = {
        {"expert_rows", expert_rows},
        {"soft_cap", soft_cap},
        {"transposed_broadcast", transposed_broadcast},
        {"long_unary", long_unary},
        {"long_weights", long_weights},
        {"integer_rows", integer_rows},
        {"long_cumsum", long_cumsum},
        {"capped_padding", capped_padding},
        {"repacked_experts", repacked_experts},
        {"unimplemented", unimplemented},
    };
    setvbuf(stdout, NULL, _IONBF, 0);
    ggml_backend_load_all();
    backend = argc == 3 ? ggml_backend_init_by_name(argv[2], NULL) : NULL;
    ctx = ggml_init((struct ggml_init_params){1 << 24, NULL, true});
    for (size_t i = 0; backend && i < sizeof faults / sizeof *faults; i++)
        if (!strcmp(argv[1], faults[i].name)) return faults[i].run(), 0;
    fprintf(stderr, "usage: %s FAULT DEVICE, where DEVICE is CPU, CUDA0 or Vulkan0\n", argv[0]);
    return 2;
}
