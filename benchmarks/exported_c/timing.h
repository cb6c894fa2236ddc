/* What both programs share. Each is started as:  PROGRAM MODEL THREADS [NAME TYPE FILE RANK SIZE...]...
 * It prints a line after its first result, and then answers each line that it reads, which gives a time in seconds,
 * with the median time of a call in that long. TYPE is ONNX's number: 1 for float32, and 7 for int64. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST = 8, MOST_SAMPLES = 100000 };

typedef struct {
    const char *name;
    int type, rank;
    int64_t shape[MOST];
    void *data;
    size_t bytes;
} input;

static void call(void);

static int read_inputs(char **words, input *inputs) {
    int count = 0;
    for (; *words; count++) {
        input *x = &inputs[count];
        x->name = *words++;
        x->type = atoi(*words++);
        FILE *file = fopen(*words++, "rb");
        x->rank = atoi(*words++);
        x->bytes = x->type == 1 ? 4 : 8;
        for (int axis = 0; axis < x->rank; axis++) x->bytes *= x->shape[axis] = atoll(*words++);
        if (!file || posix_memalign(&x->data, 64, x->bytes) || !fread(x->data, x->bytes, 1, file)) exit(1);
        fclose(file);
    }
    return count;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double timed(int calls) {
    double start = now();
    for (int n = 0; n < calls; n++) call();
    return (now() - start) / calls;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* The first line is the workspace's size. The first output goes to the file `result`. */
static void serve(size_t workspace, const void *output, size_t bytes) {
    static double samples[MOST_SAMPLES];
    printf("%zu\n", workspace), fflush(stdout);
    FILE *file = fopen("result", "wb");
    if (!file || !fwrite(output, bytes, 1, file) || fclose(file)) exit(1);
    for (double seconds; scanf("%lf", &seconds) == 1;) {
        int count = 0, calls = 1 + (int)(1e-3 / (timed(1), timed(1))); /* batches of a millisecond */
        for (double end = now() + seconds; count < MOST_SAMPLES && (count < 3 || now() < end);)
            samples[count++] = timed(calls);
        qsort(samples, count, sizeof *samples, ascending);
        printf("%g\n", samples[count / 2]), fflush(stdout);
    }
}
