/* Feeds frames of 4 numbers from standard input to a stream, 3 at a time, and writes its frames of 5. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { CHUNK = 3, IN = 4, OUT = 5, STATES = MODEL_INPUTS - MODEL_INPUT_STREAM_STATE_0 };

/* Room for elements of any type. */
static void *zeros(int input) {
    int64_t shape[8], count = 1;
    assert(model_input_shape(input, NULL, shape) == MODEL_OK);
    for (int axis = 0; axis < model_input_rank(input); axis++) count *= shape[axis];
    return calloc(count, 8);
}

int main(void) {
    model_context *context;
    assert(model_create(&context, NULL) == MODEL_OK);
    float frames[CHUNK][IN], x[IN][CHUNK];
    int64_t padding, shape[3];
    uint8_t finished = 0;
    void *inputs[MODEL_INPUTS] = {[MODEL_INPUT_X] = x, [MODEL_INPUT_STREAM_PADDING] = &padding};
    void *outputs[MODEL_OUTPUTS] = {[MODEL_OUTPUT_STREAM_FINISHED] = &finished};
    void **state = inputs + MODEL_INPUT_STREAM_STATE_0, **next = outputs + MODEL_OUTPUT_STREAM_NEXT_STATE_0;
    for (int i = 0; i < STATES; i++) {
        state[i] = zeros(MODEL_INPUT_STREAM_STATE_0 + i);
        next[i] = IN_PLACE ? state[i] : zeros(MODEL_INPUT_STREAM_STATE_0 + i);
    }
    while (!finished) {
        int count = fread(frames, sizeof *frames, CHUNK, stdin);
        padding = CHUNK - count;
        for (int i = 0; i < IN * CHUNK; i++) x[i % IN][i / IN] = i / IN < count ? frames[i / IN][i % IN] : 0;
        assert(model_run(context, NULL, (const void *const *)inputs, outputs) == MODEL_OK);
        assert(model_result_shape(MODEL_OUTPUT_OUTPUT, context, shape) == MODEL_OK && shape[1] == OUT);
        const float *y = outputs[MODEL_OUTPUT_OUTPUT];
        for (int i = 0; i < OUT * shape[2]; i++) fwrite(&y[i % OUT * shape[2] + i / OUT], sizeof *y, 1, stdout);
        for (int i = 0; i < STATES; i++) {
            void *old = state[i];
            state[i] = next[i];
            next[i] = old;
        }
    }
    model_destroy(context);
    return 0;
}
