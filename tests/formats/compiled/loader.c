/* Runs a compiled file that takes int64[n] and gives float32[n, 16], and writes the result. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "manifest.h"

enum { PAGE = 64 << 10, CANCEL = 7, HELPERS = 9 };
typedef struct { const char *name; intptr_t address; } Export;

static const char *file;
static Export known[16];
static int count;

/* What only Python has is never called. The offsets in a tuple and an array come out as 0 too. */
static intptr_t find(const char *name) {
    for (int i = 0; i < count; i++)
        if (!strcmp(known[i].name, name)) return known[i].address;
    return (intptr_t)dlsym(RTLD_DEFAULT, name);
}

static void map(size_t start, size_t size, size_t zeros, const char **imports, const Export *exports) {
    char *code = mmap(0, (size + PAGE - 1) / PAGE * PAGE + zeros, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, file + start, size);
    for (int i = 0; imports[i]; i++) ((intptr_t *)code)[i] = find(imports[i]);
    mprotect(code, size, PROT_READ | PROT_EXEC);
    for (; exports->name; exports++) known[count++] = (Export){exports->name, (intptr_t)code + exports->address};
}

int main(int argument_count, char **arguments) {
    static int64_t frame[WORDS], sizes[] = {ROWS}, input[ROWS];
    static float output[ROWS][16];
    static char cancelled;
    int descriptor = open(arguments[argument_count - 1], O_RDONLY);
    file = mmap(0, lseek(descriptor, 0, SEEK_END), PROT_READ, MAP_PRIVATE, descriptor, 0);
    LOAD
    ((void (*)(void))find("plait_pool_reset"))();
    frame[CANCEL] = (intptr_t)&cancelled, frame[HELPERS] = 2;
    for (int i = 0; i < ROWS; i++) input[i] = i % 16;
    void *arrays[] = {frame, sizes, input, output}, *tuple[] = {arrays, arrays + 1, arrays + 2, arrays + 3};
    int status = ((int (*)(void *))find("plait_run_arrays"))(tuple);
    fwrite(output, sizeof output, 1, stdout);
    return status != 0 && status != -4;
}
