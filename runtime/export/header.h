/* The model @NAME@, compiled by hybrid. Link with lib@NAME@.a, and on Linux with -lm -lpthread.
 *
 * @SUMMARY@
 *
 * Open a context, run it any number of times, and close it. A context serves one call at a time, and any number of
 * contexts can run at once. No function prints or aborts. One that can fail returns a status and, unless `error` is
 * NULL, writes a message there. A context can still be used after a failure.
 */
#ifndef HYBRID_MODEL_@NAME@_H
#define HYBRID_MODEL_@NAME@_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All models share these types, so one's output can be another's input. */
#ifndef HYBRID_TYPES_1
#define HYBRID_TYPES_1

typedef enum hybrid_status {
    HYBRID_OK = 0,
    HYBRID_BAD_ARGUMENT = 1, /* a NULL pointer, or a wrong count */
    HYBRID_BAD_TYPE = 2,     /* an input has another element type than the model takes, or a bool is past 1 */
    HYBRID_BAD_SHAPE = 3,    /* sizes do not fit the model, each other, or the bytes that were given */
    HYBRID_BAD_INDEX = 4,    /* an index in the data, such as a token, is out of range */
    HYBRID_BAD_WEIGHTS = 5,  /* the weights file is missing, cut, damaged, or from another export */
    HYBRID_BAD_CPU = 6,      /* the CPU lacks instructions that the library needs */
    HYBRID_NO_MEMORY = 7,
    HYBRID_NO_THREAD = 8,    /* the system would not start a thread */
    HYBRID_BUSY = 9          /* another thread is using the context */
} hybrid_status;

typedef struct hybrid_error {
    hybrid_status status;
    char message[1024]; /* empty after a success */
} hybrid_error;

typedef enum hybrid_type {
    HYBRID_BOOL = 1, /* one byte, which must be 0 or 1 */
    HYBRID_UINT8, HYBRID_UINT16, HYBRID_UINT32, HYBRID_UINT64,
    HYBRID_INT8, HYBRID_INT16, HYBRID_INT32, HYBRID_INT64,
    HYBRID_FLOAT16, HYBRID_BFLOAT16, HYBRID_FLOAT32, HYBRID_FLOAT64,
    HYBRID_STRING /* an int64_t that stands for a string; see the end of this file */
} hybrid_type;

/* The elements lie in row-major order, without gaps. */
typedef struct hybrid_tensor {
    hybrid_type type;
    int rank;
    const int64_t *shape;
    const void *data;
    size_t bytes; /* of the data */
} hybrid_tensor;

/* What the model declares for an input, an output or a state. */
typedef struct hybrid_port {
    hybrid_type type;
    int rank;
    const int64_t *shape;          /* -1 for a size that is dynamic */
    const char *name;              /* in UTF-8 */
    const char *const *size_names; /* for each dynamic size, its name or formula; NULL for the others */
} hybrid_port;

#endif

typedef struct @NAME@_context @NAME@_context;

enum { @NAME@_input_count = @INPUTS@, @NAME@_output_count = @OUTPUTS@, @NAME@_state_count = @STATES@ };

/* These need no context, and give NULL past the last. */
const hybrid_port *@NAME@_input(size_t number);
const hybrid_port *@NAME@_output(size_t number);
const hybrid_port *@NAME@_state(size_t number);

/* Picks the best code that this CPU can run, maps and checks the weights, and starts the threads. `weights` is the
 * path of @NAME@.weights in UTF-8, and is not read if the weights are in the library. The file must not be changed
 * in place while the context is open. `threads` counts the caller: from 1 to 256, or 0 for one on each core that
 * the process may use. After a failure, `*context` is NULL. */
hybrid_status @NAME@_open(const char *weights, int threads, @NAME@_context **context, hybrid_error *error);

/* Runs the model once, and fills `outputs`. Their shapes and data belong to the context, and last until its next run
 * or its closing. They may be inputs of that next run. The inputs are only read, and not kept. */
hybrid_status @NAME@_run(@NAME@_context *context, const hybrid_tensor *inputs, size_t input_count,
    hybrid_tensor *outputs, size_t output_count, hybrid_error *error);

/* Ends the threads, and frees all. It does nothing with NULL. */
void @NAME@_close(@NAME@_context *context);

/* Each context has its own state, which runs change. A reset puts it back to the model's initial values. */
hybrid_status @NAME@_reset(@NAME@_context *context, hybrid_error *error);
hybrid_status @NAME@_get_state(@NAME@_context *context, size_t number, void *data, size_t bytes, hybrid_error *error);
hybrid_status @NAME@_set_state(@NAME@_context *context, size_t number, const void *data, size_t bytes,
    hybrid_error *error);

/* The instruction set and the threads that a context uses, and the memory for temporaries at its last run's sizes. */
const char *@NAME@_isa(const @NAME@_context *context);
size_t @NAME@_threads(const @NAME@_context *context);
size_t @NAME@_workspace_bytes(const @NAME@_context *context);

/* The strings that the model knows have the numbers below this count. Give any other string a number from the count
 * on, the same for equal strings. For those, the first function gives NULL, and the second gives the count. */
enum { @NAME@_string_count = @STRINGS@ };
const char *@NAME@_string(int64_t number);
int64_t @NAME@_string_number(const char *text);

#ifdef __cplusplus
}
#endif

#endif
