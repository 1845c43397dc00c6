/* Serves matmul.c to gate: greets, then maps the shared frame and runs the kernel for each request. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "matmul.h"

struct array {
    size_t start;  /* bytes from the start of the frame */
    size_t stride; /* elements from one row to the next */
};

struct request {
    size_t number, frame_bytes, rows, cols, batch;
    char kernel[101], type[101];
    struct array w, x, out;
};

/* Returns 0 once gate has closed our input. A line that matches no pattern is ignored. */
static int read_request(struct request *r) {
    char line[8192];
    while (fgets(line, sizeof line, stdin)) {
        if (strcmp(line, "end\n") == 0) return 1;
        sscanf(line, "run %zu", &r->number);
        sscanf(line, "kernel %100s", r->kernel);
        sscanf(line, "type %100s", r->type);
        sscanf(line, "frame %zu", &r->frame_bytes);
        sscanf(line, "dim rows %zu", &r->rows);
        sscanf(line, "dim cols %zu", &r->cols);
        sscanf(line, "dim batch %zu", &r->batch);
        sscanf(line, "array w uint8 %zu %zu", &r->w.start, &r->w.stride);
        sscanf(line, "array x float32 %zu %zu", &r->x.start, &r->x.stride);
        sscanf(line, "array out float32 %zu %zu", &r->out.start, &r->out.stride);
    }
    return 0;
}

static void answer(const struct request *r, int shared, FILE *gate) {
    if (strcmp(r->kernel, "matmul_q4_0") != 0 || strcmp(r->type, "Q4_0") != 0) {
        fprintf(gate, "failed %zu there is no kernel %s for %s\n", r->number, r->kernel, r->type);
        return;
    }
    uint8_t *frame = mmap(NULL, r->frame_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
    if (frame == MAP_FAILED) {
        fprintf(gate, "error %zu cannot map the frame: %s\n", r->number, strerror(errno));
        return;
    }
    /* On a GPU: copy the whole frame to the device, launch, synchronise, and copy the whole frame back. */
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    matmul_q4_0(frame + r->w.start, r->w.stride, (const float *)(frame + r->x.start), r->x.stride,
                (float *)(frame + r->out.start), r->out.stride, r->rows, r->cols, r->batch);
    clock_gettime(CLOCK_MONOTONIC, &ended);
    /* Optional, for `gate compare`: the kernel's own time, without the copies. On a GPU, use its events. */
    double seconds = (double)(ended.tv_sec - began.tv_sec) + 1e-9 * (double)(ended.tv_nsec - began.tv_nsec);
    if (seconds > 0) fprintf(gate, "seconds %g\n", seconds);
    munmap(frame, r->frame_bytes);
    fprintf(gate, "done %zu\n", r->number);
}

int main(void) {
    const char *shared = getenv("GATE_FRAME_FD");
    if (!shared) {
        fputs("gate starts this program; try `gate run`\n", stderr);
        return 2;
    }
    /* Keep standard output for gate, and send whatever a library prints to standard error. */
    FILE *gate = fdopen(dup(STDOUT_FILENO), "w");
    dup2(STDERR_FILENO, STDOUT_FILENO);
    setvbuf(gate, NULL, _IOLBF, BUFSIZ);

    /* On a GPU: "kind gpu", and "device" with the name that the runtime reports. */
    fprintf(gate, "gate 1\nkind cpu\ncompiler cc %s\nready\n", __VERSION__);
    for (struct request r = {0}; read_request(&r);) answer(&r, atoi(shared), gate);
    return 0;
}
