/* Times a function of up to four pointers. Both contestants are called from here, so that neither pays for Python. */
#include <time.h>

double seconds_a_call(int (*function)(void *, void *, void *, void *), void **arguments, int calls) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < calls; i++)
        if (function(arguments[0], arguments[1], arguments[2], arguments[3])) return -1;
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9) / calls;
}
