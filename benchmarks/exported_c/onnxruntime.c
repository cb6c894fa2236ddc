#include <onnxruntime_c_api.h>

#include "timing.h"

static const OrtApi *api;
static OrtSession *session;
static const char *names[MOST];
static char *output_name;
static OrtValue *inputs[MOST], *output;
static int input_count;

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", api->GetErrorMessage(status)), exit(1);
}

static void call(void) {
    api->ReleaseValue(output);
    output = NULL;
    check(api->Run(session, NULL, names, (const OrtValue **)inputs, input_count, (const char **)&output_name, 1, &output));
}

int main(int count, char **words) {
    static input given[MOST];
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtMemoryInfo *memory;
    OrtAllocator *allocator;
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "benchmark", &environment));
    check(api->CreateSessionOptions(&options));
    check(api->SetIntraOpNumThreads(options, atoi(words[2])));
    check(api->CreateSession(environment, words[1], options, &session));
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->SessionGetOutputName(session, 0, allocator, &output_name));
    check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    input_count = read_inputs(words + 3, given);
    for (int n = 0; n < input_count; n++) {
        input *x = &given[n];
        names[n] = x->name;
        check(api->CreateTensorWithDataAsOrtValue(memory, x->data, x->bytes, x->shape, x->rank, x->type, &inputs[n]));
    }
    call();
    void *data;
    size_t bytes;
    check(api->GetTensorMutableData(output, &data));
    check(api->GetTensorSizeInBytes(output, &bytes));
    serve(0, data, bytes);
}
