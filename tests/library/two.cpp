// Two models in one program, in C++. Each multiplies 3 numbers by a matrix of its own.
#include <stdio.h>

#include "first.h"
#include "second.h"

int main() {
    first_context *first;
    second_context *second;
    float x[3] = {1, 2, 3}, y[3], z[3];
    const void *inputs[] = {x, y};
    void *outputs[] = {y, z};
    if (first_create(&first, nullptr) || second_create(&second, nullptr)) return 1;
    if (first_run(first, nullptr, inputs, outputs) || second_run(second, nullptr, inputs + 1, outputs + 1)) return 2;
    first_destroy(first);
    second_destroy(second);
    printf("%g %g %g", z[0], z[1], z[2]);
}
