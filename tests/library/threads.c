/* Loads a shared library again and again. Each time, two threads make, run and end contexts that have workers.
 * The model is y = x[ROWS, SIDE] @ w[SIDE, SIDE], where w is all ones. */
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "model.h"

enum { ROWS = 24, SIDE = 256 };

static __typeof__(model_create) *create;
static __typeof__(model_run) *run;
static __typeof__(model_destroy) *destroy;

static int entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* The system lists a thread for a moment after it has been joined. */
static void await_threads(int count) {
    for (int tries = 0; entries("/proc/self/task") != count; tries++) assert(tries < 10000 && !usleep(1000));
}

static void *use(void *weights) {
    float *x = malloc(2 * ROWS * SIDE * sizeof *x), *y = x + ROWS * SIDE;
    for (int threads = 0; threads <= 3; threads++) {
        model_context *context;
        assert(create(&context, &(model_options){.threads = threads, .weights_path = weights}) == MODEL_OK);
        for (int turn = 0; turn < threads; turn++) {
            for (int i = 0; i < ROWS * SIDE; i++) x[i] = i / SIDE + turn;
            assert(run(context, NULL, &(const void *){x}, &(void *){y}) == MODEL_OK);
            for (int i = 0; i < ROWS * SIDE; i++) assert(y[i] == x[i] * SIDE);
            /* Long enough for the workers to fall asleep. */
            if (threads == 2) usleep(5000);
        }
        destroy(context);
    }
    free(x);
    return NULL;
}

int main(int count, char **arguments) {
    assert(count == 3);
    int threads = entries("/proc/self/task"), files = entries("/proc/self/fd");
    for (int round = 0; round < 4; round++) {
        void *library = dlopen(arguments[1], RTLD_NOW);
        assert(library);
        *(void **)&create = dlsym(library, "model_create");
        *(void **)&run = dlsym(library, "model_run");
        *(void **)&destroy = dlsym(library, "model_destroy");
        model_context *context;
        assert(create(&context, &(model_options){.weights_path = arguments[2]}) == MODEL_OK);
        await_threads(threads + 2);
        pthread_t other;
        assert(!pthread_create(&other, NULL, use, arguments[2]));
        use(arguments[2]);
        assert(!pthread_join(other, NULL));
        destroy(context);
        assert(!dlclose(library) && !dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD));
        await_threads(threads);
    }
    assert(entries("/proc/self/fd") == files);
    return 0;
}
