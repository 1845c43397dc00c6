// Runs under qemu, and calls the functions that emulator.py asks for. Arguments: the descriptors of the requests,
// the replies and the shared memory, and then that memory's address and size.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// Arm passes integers and floats in registers of their own, and further integers on the stack.
// A function ignores those that it does not take, so this one type fits all.
#define FOUR(type) type, type, type, type
#define FROM(array, at) array[at], array[at + 1], array[at + 2], array[at + 3]
typedef uint64_t (*Function)(FOUR(float), FOUR(float), FOUR(uint64_t), FOUR(uint64_t), FOUR(uint64_t),
                             FOUR(uint64_t), FOUR(uint64_t));

// A copy of this process answers until it ends. Then the original answers the call that was pending.
static uint64_t lend(uint64_t ended) { return fork() ? wait(NULL), ended : 0; }

int main(int count, char **arguments) {
    int requests = atoi(arguments[1]), replies = atoi(arguments[2]), shared = atoi(arguments[3]);
    void *address = (void *)atol(arguments[4]);
    if (mmap(address, atol(arguments[5]), PROT_READ | PROT_WRITE, MAP_SHARED, shared, 0) != address) return 1;
    void *functions[] = {dlopen, dlerror, dlsym, memcpy, strlen, malloc, free, lend, _exit};
    if (write(replies, functions, sizeof functions) < 0) return 1;

    struct { Function function; float floats[8]; uint64_t integers[20]; } call;
    while (read(requests, &call, sizeof call) == sizeof call) {
        uint64_t result = call.function(FROM(call.floats, 0), FROM(call.floats, 4), FROM(call.integers, 0),
                                        FROM(call.integers, 4), FROM(call.integers, 8), FROM(call.integers, 12),
                                        FROM(call.integers, 16));
        if (write(replies, &result, sizeof result) < 0) return 1;
    }
    _exit(0);
}
