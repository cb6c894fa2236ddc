/* Runs many models, which "models.h" lists, on the jobs in one file, and writes the results to another.
 * Numbers are int64. A job is a model's number and a count of tensors, or -1 for a reset. A result is a status, the
 * instruction set or the message, and a count of tensors. A tensor is a type, a rank, a shape, a size and the bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "models.h"

enum { MOST = 256 };
static FILE *jobs, *results;

static int64_t get(void) {
    int64_t number;
    return fread(&number, 8, 1, jobs) ? number : -2;
}

static void put(int64_t number) { fwrite(&number, 8, 1, results); }

static void *get_bytes(size_t count) {
    void *bytes = malloc(count);
    if (fread(bytes, 1, count, jobs) != count) exit(3);
    return bytes;
}

static void report(hybrid_status status, const char *text, hybrid_tensor *outputs, int count) {
    put(status), put((int64_t)strlen(text)), fputs(text, results), put(count);
    for (hybrid_tensor *y = outputs; y < outputs + count; y++) {
        put(y->type), put(y->rank), fwrite(y->shape, 8, (size_t)y->rank, results);
        put((int64_t)y->bytes), fwrite(y->data, 1, y->bytes, results);
    }
}

#define DECLARE(number, name) static name##_context *name##_opened;
#define CLOSE(number, name) name##_close(name##_opened);
#define RUN(number, name)                                                                                     \
    if (model == number) {                                                                                    \
        hybrid_status status = HYBRID_OK;                                                                     \
        if (!name##_opened) status = name##_open(#name "/" #name ".weights", 2, &name##_opened, &error);      \
        if (!status && count < 0) status = name##_reset(name##_opened, &error);                               \
        else if (!status) status = name##_run(name##_opened, in, (size_t)count, out, name##_output_count, &error); \
        report(status, status ? error.message : name##_isa(name##_opened), out,                               \
               status || count < 0 ? 0 : name##_output_count);                                                \
    }

MODELS(DECLARE)

int main(void) {
    static hybrid_tensor in[MOST], out[MOST];
    hybrid_error error;
    jobs = fopen("jobs", "rb"), results = fopen("results", "wb");
    for (int64_t model; (model = get()) >= 0;) {
        int64_t count = get();
        for (int n = 0; n < count; n++) {
            in[n].type = (hybrid_type)get();
            in[n].rank = (int)get();
            in[n].shape = get_bytes(8 * (size_t)in[n].rank);
            in[n].data = get_bytes(in[n].bytes = (size_t)get());
        }
        MODELS(RUN)
        for (int n = 0; n < count; n++) free((void *)in[n].shape), free((void *)in[n].data);
    }
    MODELS(CLOSE)
    return fclose(jobs) || fclose(results);
}
