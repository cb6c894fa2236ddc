#include "model.h"
#include "timing.h"

static model_context *context;
static hybrid_tensor inputs[MOST], outputs[MOST];
static hybrid_error error;

static void check(hybrid_status status) {
    if (status != HYBRID_OK) fprintf(stderr, "%s\n", error.message), exit(1);
}

static void call(void) { check(model_run(context, inputs, model_input_count, outputs, model_output_count, &error)); }

int main(int count, char **words) {
    static input given[MOST];
    for (int n = read_inputs(words + 3, given); n--;) {
        input *x = &given[n];
        inputs[n] = (hybrid_tensor){x->type == 1 ? HYBRID_FLOAT32 : HYBRID_INT64, x->rank, x->shape, x->data, x->bytes};
    }
    check(model_open(words[1], atoi(words[2]), &context, &error));
    call();
    serve(model_workspace_bytes(context), outputs[0].data, outputs[0].bytes);
}
