/* The C API's promises, on the models that test_api.py exports. It is built as C and as C++. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "counter/counter.h"
#include "turns/turns.h"

#define CHECK(test) \
    if (!(test)) fprintf(stderr, "line %d: %s\n", __LINE__, error.message), exit(1)
#define FAILS(call, code, text) CHECK((call) == (code) && error.status == (code) && strstr(error.message, text))

enum { WIDTH = 300, ROWS = 400, CONTEXTS = 4 };
static float ones[ROWS * WIDTH];

static hybrid_tensor tensor(hybrid_type type, int rank, const int64_t *shape, const void *data, size_t bytes) {
    hybrid_tensor made = {type, rank, shape, data, bytes};
    return made;
}

static void ports(void) {
    hybrid_error error = {HYBRID_OK, ""};
    const hybrid_port *x = counter_input(0), *calls = counter_state(0);
    CHECK(!strcmp(x->name, "x") && x->type == HYBRID_FLOAT32 && x->rank == 2 && x->shape[0] == -1 && x->shape[1] == WIDTH);
    CHECK(!strcmp(x->size_names[0], "rows") && !x->size_names[1]);
    CHECK(!strcmp(calls->name, "calls") && calls->type == HYBRID_INT64 && calls->rank == 0);
    CHECK(counter_output(1)->shape[0] == -1 && !counter_output(counter_output_count) && !counter_input((size_t)-1));
    CHECK(!turns_state(0) && !turns_string(0) && turns_string_number("a") == 0 && turns_string_number(NULL) == 0);
}

static void misuse(void) {
    hybrid_error error;
    counter_context *context = (counter_context *)&error;
    FAILS(counter_open(NULL, 1, &context, &error), HYBRID_BAD_ARGUMENT, "path");
    CHECK(!context);
    FAILS(counter_open("counter/counter.weights", 1, NULL, &error), HYBRID_BAD_ARGUMENT, "NULL");
    FAILS(counter_open("counter/counter.weights", -1, &context, &error), HYBRID_BAD_ARGUMENT, "got -1");
    FAILS(counter_open("counter/counter.weights", 257, &context, &error), HYBRID_BAD_ARGUMENT, "256, got 257");
    static char long_path[5000];
    memset(long_path, 'a', sizeof long_path - 1);
    FAILS(counter_open(long_path, 1, &context, &error), HYBRID_BAD_WEIGHTS, "aaaa");
    CHECK(strlen(error.message) == sizeof error.message - 1);
    CHECK(counter_open("absent", 1, &context, NULL) == HYBRID_BAD_WEIGHTS);
    counter_close(NULL);
    CHECK(!counter_isa(NULL) && !counter_threads(NULL) && !counter_workspace_bytes(NULL));
    CHECK(!counter_open("counter/counter.weights", 0, &context, &error) && !error.status && !error.message[0]);
    CHECK(counter_threads(context) >= 1);

    int64_t shape[] = {2, WIDTH}, narrow[] = {2, 3}, negative[] = {INT64_MIN, WIDTH}, huge[] = {INT64_MAX, WIDTH};
    int64_t none[] = {0, WIDTH}, calls = 0;
    const size_t bytes = 2 * WIDTH * 4;
    hybrid_tensor x = tensor(HYBRID_FLOAT32, 2, shape, ones, bytes), y[2];
    FAILS(counter_run(NULL, &x, 1, y, 2, &error), HYBRID_BAD_ARGUMENT, "context is NULL");
    FAILS(counter_run(context, NULL, 1, y, 2, &error), HYBRID_BAD_ARGUMENT, "inputs is NULL");
    FAILS(counter_run(context, &x, 1, NULL, 2, &error), HYBRID_BAD_ARGUMENT, "outputs is NULL");
    FAILS(counter_run(context, &x, 0, y, 2, &error), HYBRID_BAD_ARGUMENT, "inputs: expected 1, got 0");
    FAILS(counter_run(context, &x, 1, y, 1, &error), HYBRID_BAD_ARGUMENT, "outputs: expected 2, got 1");
    const struct { hybrid_tensor x; hybrid_status status; const char *text; } wrong[] = {
        {tensor(HYBRID_FLOAT64, 2, shape, ones, bytes), HYBRID_BAD_TYPE, "'x': expected float32[rows, 300], got float64"},
        {tensor((hybrid_type)15, 2, shape, ones, bytes), HYBRID_BAD_TYPE, "unknown type 15"},
        {tensor(HYBRID_FLOAT32, -7, shape, ones, bytes), HYBRID_BAD_SHAPE, "rank of -7"},
        {tensor(HYBRID_FLOAT32, 2, NULL, ones, bytes), HYBRID_BAD_ARGUMENT, "shape that is NULL"},
        {tensor(HYBRID_FLOAT32, 2, shape, NULL, bytes), HYBRID_BAD_ARGUMENT, "NULL for data"},
        {tensor(HYBRID_FLOAT32, 2, narrow, ones, 24), HYBRID_BAD_SHAPE, "got [2, 3]"},
        {tensor(HYBRID_FLOAT32, 2, negative, ones, 0), HYBRID_BAD_SHAPE, "got [-9223372036854775808, 300]"},
        {tensor(HYBRID_FLOAT32, 2, huge, ones, SIZE_MAX), HYBRID_BAD_SHAPE, "too large"},
        {tensor(HYBRID_FLOAT32, 2, shape, ones, bytes - 1), HYBRID_BAD_SHAPE, "2400 bytes, and not 2399"},
    };
    for (size_t n = 0; n < sizeof wrong / sizeof *wrong; n++) {
        FAILS(counter_run(context, &wrong[n].x, 1, y, 2, &error), wrong[n].status, wrong[n].text);
        CHECK(counter_run(context, &wrong[n].x, 1, y, 2, NULL) == wrong[n].status);
    }
    FAILS(counter_reset(NULL, &error), HYBRID_BAD_ARGUMENT, "context is NULL");
    FAILS(counter_get_state(context, 1, &calls, 8, &error), HYBRID_BAD_ARGUMENT, "number 1");
    FAILS(counter_get_state(context, 0, NULL, 8, &error), HYBRID_BAD_ARGUMENT, "NULL");
    FAILS(counter_set_state(context, 0, &calls, 4, &error), HYBRID_BAD_SHAPE, "'calls': expected int64[], which takes 8");

    /* It was exported after one call, and no failure has counted as another. */
    x = tensor(HYBRID_FLOAT32, 2, none, NULL, 0);
    CHECK(!counter_run(context, &x, 1, y, 2, NULL) && y[0].bytes == 0 && y[1].shape[0] == 0 && y[1].data);
    CHECK(!counter_get_state(context, 0, &calls, 8, &error) && calls == 12);
    CHECK(!counter_reset(context, &error) && !counter_get_state(context, 0, &calls, 8, &error) && calls == 10);
    counter_close(context);
}

/* Each call turns the rows round and adds the count of calls. Results go back in, with sizes that change. */
static void *stream(void *threads) {
    hybrid_error error;
    counter_context *context;
    CHECK(!counter_open("counter/counter.weights", *(int *)threads, &context, &error));
    CHECK(counter_threads(context) == (size_t)*(int *)threads);
    for (int64_t rows = 1; rows <= ROWS; rows += 133) {
        int64_t shape[] = {rows, WIDTH}, calls = 0;
        float *start = (float *)calloc((size_t)rows * WIDTH, 4);
        for (int64_t row = 0; row < rows; row++) start[row * WIDTH] = (float)row;
        hybrid_tensor io[2] = {tensor(HYBRID_FLOAT32, 2, shape, start, (size_t)rows * WIDTH * 4)};
        CHECK(!counter_set_state(context, 0, &calls, 8, &error));
        for (int call = 0; call < 6; call++) CHECK(!counter_run(context, io + call % 2, 1, io, 2, &error));
        for (int64_t row = 0; row < rows; row++)
            for (int n = 0; n < 2; n++) CHECK(((const float *)io[n].data)[row * WIDTH] == (float)(row + 21));
        free(start);
    }
    counter_close(context);
    return NULL;
}

static void many_contexts(void) {
    pthread_t threads[CONTEXTS];
    int counts[CONTEXTS];
    for (int n = 0; n < CONTEXTS; n++) counts[n] = n + 1, pthread_create(&threads[n], NULL, stream, &counts[n]);
    for (int n = 0; n < CONTEXTS; n++) pthread_join(threads[n], NULL);
}

static turns_context *shared;
static int seen_busy;

static hybrid_status count_to(int64_t turns, int64_t length, hybrid_tensor *y, hybrid_error *error) {
    hybrid_tensor x[] = {tensor(HYBRID_INT64, 0, NULL, &turns, 8), tensor(HYBRID_INT64, 0, NULL, &length, 8)};
    return turns_run(shared, x, 2, y, 2, error);
}

static void *keep_busy(void *unused) {
    hybrid_tensor y[2];
    while (!__atomic_load_n(&seen_busy, __ATOMIC_SEQ_CST)) count_to(100000, 1, y, NULL);
    return unused;
}

static void one_context(void) {
    hybrid_error error;
    hybrid_tensor y[2];
    pthread_t thread;
    CHECK(!turns_open(NULL, 1, &shared, &error)); /* its weights are embedded */
    CHECK(!count_to(1500000, 5, y, &error) && *(const int64_t *)y[0].data == 1500000); /* long enough to pause */
    FAILS(count_to(1, 1 << 21, y, &error), HYBRID_NO_MEMORY, "out of memory");
    FAILS(count_to(1, 1 << 23, y, &error), HYBRID_BAD_SHAPE, "the limit is");
    CHECK(!count_to(2, 300, y, &error) && y[1].shape[0] == 300 && ((const int64_t *)y[1].data)[89999] == 598);
    pthread_create(&thread, NULL, keep_busy, NULL);
    while (turns_reset(shared, &error) == HYBRID_OK) usleep(100);
    __atomic_store_n(&seen_busy, 1, __ATOMIC_SEQ_CST);
    pthread_join(thread, NULL);
    CHECK(error.status == HYBRID_BUSY && !turns_reset(shared, &error));
    turns_close(shared);
}

static void after_a_fork(void) {
    hybrid_error error;
    counter_context *context;
    int64_t shape[] = {ROWS, WIDTH};
    hybrid_tensor x = tensor(HYBRID_FLOAT32, 2, shape, ones, sizeof ones), y[2];
    int status;
    CHECK(!counter_open("counter/counter.weights", 3, &context, &error) && !counter_run(context, &x, 1, y, 2, &error));
    pid_t child = fork();
    CHECK(!counter_run(context, &x, 1, y, 2, &error) && ((const float *)y[0].data)[ROWS * WIDTH - 1] == 14);
    counter_close(context);
    if (!child) _exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    for (int n = 0; n < ROWS * WIDTH; n++) ones[n] = 1;
    ports();
    misuse();
    many_contexts();
    one_context();
    after_a_fork();
    return 0;
}
