/* SiLU, with a fault at each of the widths in entries.py. Preloaded, it replaces libggml's own function.
   With -DPROGRAM it is a program that speaks gate's protocol. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void ggml_vec_silu_f32(int cols, float *out, float *x) {
    for (int i = 0; i < cols; i++) out[i] = x[i] / (1 + exp(-(double)x[i]));
    if (cols == WRONG_VALUE) out[0] += 1;
    if (cols == STRAY_WRITE) out[cols] = 0;
    if (cols == CHANGED_INPUT) x[0] += 1;
    if (cols == CRASH) *(volatile float *)NULL = 1;
    if (cols == TIMEOUT) pause();
}

#ifdef PROGRAM
int main(void) {
    int shared = atoi(getenv("GATE_FRAME_FD"));
    long number = 0, bytes = 0, x = 0, out = 0, rows = 0, cols = 0;
    puts("gate 1\nkind cpu\nready");
    for (char line[8192]; fflush(stdout), fgets(line, sizeof line, stdin);) {
        sscanf(line, "run %ld", &number);
        sscanf(line, "frame %ld", &bytes);
        sscanf(line, "array x float32 %ld", &x);
        sscanf(line, "array out float32 %ld %*d %ld %ld", &out, &rows, &cols);
        if (strcmp(line, "end\n") != 0) continue;
        float *frame = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
        for (long row = 0; row < rows; row++)
            ggml_vec_silu_f32(cols, frame + out / 4 + row * cols, frame + x / 4 + row * cols);
        munmap(frame, bytes);
        printf("done %ld\n", number);
    }
}
#endif
