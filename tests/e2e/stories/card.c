/* SiLU on the processor, by a program that poses as the card which its environment names. It logs each case. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

int main(void) {
    int architecture = atoi(getenv("CARD_SM")), shared = atoi(getenv("GATE_FRAME_FD"));
    printf("gate 1\nkind gpu\ndevice %s\narchitecture sm_%d\nmemory_bytes %s\nready\n",
           getenv("CARD_NAME"), architecture, getenv("CARD_BYTES"));
    fflush(stdout);
    FILE *log = fopen(getenv("CARD_LOG"), "a");
    long number = 0, bytes = 0, x = 0, out = 0, rows = 0, cols = 0;
    for (char line[8192]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        sscanf(line, "run %ld", &number);
        sscanf(line, "frame %ld", &bytes);
        sscanf(line, "array x float32 %ld", &x);
        sscanf(line, "array out float32 %ld %*d %ld %ld", &out, &rows, &cols);
        if (strcmp(line, "end\n") != 0) continue;
        float *frame = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
        for (long i = 0; i < rows * cols; i++)
            frame[out / 4 + i] = frame[x / 4 + i] / (1 + exp(-(double)frame[x / 4 + i]));
        fprintf(log, "%ld %ld %ld %a\n", bytes, rows, cols, frame[x / 4]);
        fflush(log);
        munmap(frame, bytes);
        printf("done %ld %s\n", number, architecture >= 80 ? "fused" : "plain");
    }
}
