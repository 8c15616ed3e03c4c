/* What a library says of itself, and of bad arguments. The model is y = x[batch, 3] @ w[3, 2], for 2 threads. */
#include <assert.h>
#include <stddef.h>
#include <string.h>

#include "model.h"

static void descriptions(void) {
    int64_t sizes[MODEL_SIZES] = {5}, shape[2];
    assert(model_size_count() == MODEL_SIZES && !strcmp(model_size_name(MODEL_SIZE_BATCH), "batch"));
    assert(model_input_count() == MODEL_INPUTS && !strcmp(model_input_name(MODEL_INPUT_X), "x"));
    assert(model_output_count() == MODEL_OUTPUTS && !strcmp(model_output_name(MODEL_OUTPUT_Y), "y"));
    assert(model_input_type(0) == MODEL_FLOAT32 && model_output_type(0) == MODEL_FLOAT32);
    assert(model_input_rank(0) == 2 && model_output_rank(0) == 2);
    assert(model_input_shape(0, sizes, shape) == MODEL_OK && shape[0] == 5 && shape[1] == 3);
    assert(model_output_shape(0, sizes, shape) == MODEL_OK && shape[0] == 5 && shape[1] == 2);
    for (int outside = -1; outside < 2; outside += 2) {
        assert(!model_size_name(outside) && !model_input_name(outside) && !model_output_name(outside));
        assert(model_input_type(outside) == -1 && model_output_rank(outside) == -1);
        assert(model_input_shape(outside, sizes, shape) == MODEL_BAD_ARGUMENT);
    }
    assert(model_input_shape(0, NULL, shape) == MODEL_BAD_ARGUMENT);
    assert(model_output_shape(0, sizes, NULL) == MODEL_BAD_ARGUMENT);
    assert(!strcmp(model_status_text(MODEL_OK), "no error") && strstr(model_status_text(MODEL_BAD_INDEX), "index"));
    assert(!model_status_text(-1) && !model_status_text(MODEL_BAD_INDEX + 1));
}

static void creating(void) {
    static _Alignas(64) char arena[128];
    const model_options bad[] = {
        {.threads = -1}, {.threads = 3}, {.arena = arena + 32}, {.arena = arena, .arena_bytes = -1}, {.arena_bytes = 64},
    };
    model_context *context;
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        context = (model_context *)arena;
        assert(model_create(&context, &bad[i]) == MODEL_BAD_ARGUMENT && !context);
    }
    assert(model_create(&context, &(model_options){.weights_path = "unwanted"}) == MODEL_BAD_WEIGHTS);
    assert(model_create(NULL, NULL) == MODEL_BAD_ARGUMENT);
    assert(model_message(NULL) && model_arena_used(NULL) == 0);
    model_destroy(NULL);
}

static void running(void) {
    model_context *context;
    float x[4] = {1, 0, 2}, y[3];
    int64_t one = 1, none = 0, negative = -1, huge = INT64_MAX, shape[2];
    const void *input = x, *no_input = NULL, *odd_input = (char *)x + 1;
    void *output = y, *no_output = NULL, *odd_output = (char *)y + 2;
    assert(model_create(&context, NULL) == MODEL_OK);
    assert(model_result_shape(0, context, shape) == MODEL_BAD_ARGUMENT);
    assert(model_result_shape(0, NULL, shape) == MODEL_BAD_ARGUMENT);
    assert(model_run(NULL, &one, &input, &output) == MODEL_BAD_ARGUMENT);
    const struct { const int64_t *sizes; const void **inputs; void **outputs; } bad[] = {
        {NULL, &input, &output}, {&negative, &input, &output}, {&huge, &input, &output},
        {&one, NULL, &output}, {&one, &no_input, &output}, {&one, &odd_input, &output},
        {&one, &input, NULL}, {&one, &input, &no_output}, {&one, &input, &odd_output},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        assert(model_run(context, bad[i].sizes, bad[i].inputs, bad[i].outputs) == MODEL_BAD_ARGUMENT);
        assert(!strcmp(model_message(context), model_status_text(MODEL_BAD_ARGUMENT)));
    }
    assert(model_arena_bytes(NULL) == -1 && model_arena_bytes(&negative) == -1);
    assert(model_run(context, &none, &no_input, &no_output) == MODEL_OK);
    assert(model_run(context, &one, &input, &output) == MODEL_OK && y[0] == 8 && y[1] == 11);
    model_destroy(context);
}

int main(void) {
    descriptions();
    creating();
    running();
    return 0;
}
