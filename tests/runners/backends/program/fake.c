/* A SiLU program that misbehaves as its first argument says. A second argument replaces its handshake. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char *mode;
static int is(const char *name) { return strcmp(mode, name) == 0; }

static void flood(FILE *stream, const char *text) {
    for (;;) fputs(text, stream);
}

static void note_process(void) {
    FILE *file = fopen("pids", "a");
    fprintf(file, "%d\n", (int)getpid());
    fclose(file);
}

static void send_handshake(const char *handshake) {
    if (is("silent")) pause();
    if (is("handshake_flood")) flood(stderr, "loading\n");
    if (is("no_library")) fputs("libhip.so: cannot open\n", stderr), exit(127);
    if (is("two_devices")) printf("gate 1\ndevices 2\nkind gpu\ndevice Card %s\nready\n", getenv("GATE_DEVICE"));
    else if (is("changes_device")) printf("gate 1\nkind gpu\ndevice Card %d\nready\n", (int)getpid());
    else fputs(handshake, stdout);
    fflush(stdout);
}

/* Returns 1 if it has replied. */
static int misbehave(long number, int shared) {
    if (is("garbage")) return printf("\x1b[31m\xff\xfe hello\n");
    if (is("mid_reply")) printf("don"), exit(0);
    if (is("segfault") || is("changes_device")) fputs("about to read NULL\n", stderr), raise(SIGSEGV);
    if (is("killed")) raise(SIGKILL);
    if (is("wrong_number")) return printf("done %ld\n", number + 1);
    if (is("truncate") && ftruncate(shared, 10) == 0) return printf("done %ld\n", number);
    if (is("grow") && ftruncate(shared, 1 << 20) == 0) return printf("done %ld\n", number);
    if (is("flood_line")) flood(stdout, "x");
    if (is("flood_lines")) flood(stdout, "loading\n");
    if (is("flood_phases")) flood(stdout, "compiling\nrunning\n");
    if (is("flood_stderr")) flood(stderr, "warning warning warning\n");
    if (is("close_stdout")) close(1), pause();
    if (is("compile_forever")) puts("compiling"), fflush(stdout), pause();
    if (is("orphan") || is("hang")) {
        int parent = fork();
        if (parent && is("orphan")) exit(4);
        if (!parent) note_process();
        pause();
    }
    if (is("failed") || is("compile_error") || is("unsupported") || is("error"))
        return printf("%s %ld for a reason\n", mode, number);
    if (is("compiles") && number == 1) puts("compiling"), puts("running");
    if (is("chatty") && number == 1)
        for (int i = 0; i < 100000; i++) fputs("a line of a long log\n", stderr);
    return 0;
}

int main(int count, char **arguments) {
    mode = arguments[1];
    note_process();
    send_handshake(count > 2 ? arguments[2] : "gate 1\nkind cpu\nready\n");
    int shared = atoi(getenv("GATE_FRAME_FD"));
    long number = 0, bytes = 0, x = 0, out = 0, size[2] = {0, 0};
    for (char line[8192]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        sscanf(line, "run %ld", &number);
        sscanf(line, "frame %ld", &bytes);
        sscanf(line, "array x float32 %ld", &x);
        sscanf(line, "array out float32 %ld %*d %ld %ld", &out, &size[0], &size[1]);
        if (strcmp(line, "end\n") != 0 || misbehave(number, shared)) continue;
        float *frame = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0);
        for (long i = 0; i < size[0] * size[1]; i++)
            frame[out / 4 + i] = frame[x / 4 + i] / (1 + exp(-(double)frame[x / 4 + i]));
        munmap(frame, bytes);
        printf("done %ld scalar\n", number);
    }
}
