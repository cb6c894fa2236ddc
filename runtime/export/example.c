/* Runs the model @NAME@ once. It takes the inputs as .npy files, in order, and writes output_0.npy and so on.
 *
 *     cc -O2 example.c lib@NAME@.a -lm -lpthread -o example
 *     ./example [--weights FILE] [--threads COUNT] INPUT.npy ...
 *
 * `run`, near the end, shows how to use the library. The rest reads and writes NumPy's files.
 */
#define _CRT_SECURE_NO_WARNINGS
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "@NAME@.h"

enum { MAX_RANK = 64, MAX_HEADER = 4096 };

/* By hybrid_type. NumPy saves bfloat16 as two raw bytes. */
static const char *const CODES[] = {"", "b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "V2", "f4", "f8"};

static void **blocks;   /* all that was allocated; each block starts with the address of the one before */
static FILE *file;      /* the one that is open */
static @NAME@_context *context;
static char **strangers; /* the inputs' strings that the model does not know */
static size_t strangers_used, strangers_room;

static void finish(int code) {
    @NAME@_close(context);
    if (file) fclose(file);
    while (blocks) {
        void **before = (void **)*blocks;
        free(blocks);
        blocks = before;
    }
    exit(code);
}

static void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("example: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    finish(1);
}

/* Zeros, which last until the program ends. */
static void *allocate(size_t count, size_t size) {
    void **block = size && count > (SIZE_MAX - 16) / size ? NULL : (void **)calloc(1, count * size + 16);
    if (!block) fail("out of memory");
    *block = blocks;
    blocks = block;
    return (char *)block + 16;
}

static size_t elements(const hybrid_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        size_t extent = (size_t)tensor->shape[axis];
        count = extent && count > SIZE_MAX / extent ? SIZE_MAX : count * extent;
    }
    return count;
}

/* ---- Strings, which NumPy keeps as UTF-32 and the model as numbers ---- */

static int64_t numbered(const uint32_t *points, size_t width) {
    char *text = (char *)allocate(width + 1, 4), *end = text;
    for (size_t n = 0; n < width && points[n]; n++) {
        int more = (points[n] >= 0x80) + (points[n] >= 0x800) + (points[n] >= 0x10000);
        *end++ = (char)(more ? (0xFF80u >> more) | (points[n] >> 6 * more) : points[n]);
        while (more--) *end++ = (char)(0x80 | (points[n] >> 6 * more & 0x3F));
    }
    int64_t number = @NAME@_string_number(text);
    if (number < @NAME@_string_count) return number;
    for (size_t n = 0; n < strangers_used; n++)
        if (!strcmp(strangers[n], text)) return number + (int64_t)n;
    if (strangers_used == strangers_room) {
        char **larger = (char **)allocate(strangers_room = 2 * strangers_room + 16, sizeof *larger);
        for (size_t n = 0; n < strangers_used; n++) larger[n] = strangers[n];
        strangers = larger;
    }
    strangers[strangers_used] = text;
    return number + (int64_t)strangers_used++;
}

/* Gives the count of code points, and writes them unless `points` is NULL. */
static size_t spell(int64_t number, uint32_t *points) {
    uint64_t stranger = (uint64_t)number - @NAME@_string_count;
    const char *text = stranger < strangers_used ? strangers[stranger] : @NAME@_string(number);
    size_t count = 0;
    if (!text) fail("the model gave a number that stands for no string");
    for (const unsigned char *at = (const unsigned char *)text; *at; count++) {
        int more = (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
        uint32_t point = *at++ & (more ? 0x3Fu >> more : 0xFFu);
        while (more-- && *at) point = point << 6 | (*at++ & 0x3Fu);
        if (points) points[count] = point;
    }
    return count;
}

/* ---- Reading ---- */

/* What follows a key in the header, which is a Python dictionary. */
static const char *field(const char *header, const char *key, const char *path) {
    const char *at = strstr(header, key);
    if (!at) fail("%s: its header lacks %s", path, key);
    return at + strlen(key) + strspn(at + strlen(key), ": ");
}

static void read_header(const char *path, char *header) {
    unsigned char start[12] = {0};
    if (fread(start, 1, 10, file) != 10 || memcmp(start, "\x93NUMPY", 6)) fail("%s is no .npy file", path);
    if (start[6] > 1 && fread(start + 10, 1, 2, file) != 2) fail("%s is cut short", path);
    size_t length = start[8] | (size_t)start[9] << 8 | (size_t)start[10] << 16 | (size_t)start[11] << 24;
    if (length >= MAX_HEADER) fail("%s: its header has more than %d bytes", path, MAX_HEADER);
    if (fread(header, 1, length, file) != length) fail("%s is cut short", path);
    header[length] = 0;
}

/* Gives the bytes of one element. */
static size_t read_type(const char *path, const char *at, hybrid_tensor *tensor) {
    if (at[0] == '\'' && (at[1] == '<' || at[1] == '|')) {
        unsigned long size = at[2] ? strtoul(at + 3, NULL, 10) : 0;
        tensor->type = HYBRID_STRING;
        if (at[2] == 'U' && size > 0 && size < 1ul << 24) return 4 * size;
        for (int type = HYBRID_BOOL; type < HYBRID_STRING; type++) {
            tensor->type = (hybrid_type)type;
            if (!strncmp(at + 2, CODES[type], 2) && at[4] == '\'') return size;
        }
    }
    fail("%s: expected booleans, little-endian numbers or str, got %.*s", path, (int)strcspn(at, ","), at);
    return 0;
}

static void read_shape(const char *path, const char *at, hybrid_tensor *tensor) {
    int64_t *shape = (int64_t *)allocate(MAX_RANK, sizeof *shape);
    tensor->shape = shape;
    if (*at++ != '(') fail("%s: its shape is malformed", path);
    for (tensor->rank = 0; *(at += strspn(at, ", ")) != ')'; tensor->rank++) {
        size_t digits = strspn(at, "0123456789");
        if (!digits || digits > 18 || tensor->rank == MAX_RANK) fail("%s: its shape is malformed", path);
        shape[tensor->rank] = strtoll(at, NULL, 10);
        at += digits;
    }
}

static char *read_data(const char *path, size_t count, size_t size) {
    long here = ftell(file), end = here < 0 || fseek(file, 0, SEEK_END) ? -1 : ftell(file); /* a pipe has no end */
    if (here >= 0) fseek(file, here, SEEK_SET);
    if (end >= 0 && size && count > (size_t)(end - here) / size) fail("%s is cut short", path);
    char *data = (char *)allocate(count, size);
    if (fread(data, 1, count * size, file) != count * size) fail("%s is cut short", path);
    return data;
}

static char *in_row_major_order(const char *data, const hybrid_tensor *tensor, size_t size) {
    size_t count = elements(tensor);
    char *ordered = (char *)allocate(count, size);
    for (size_t n = 0; n < count; n++) {
        size_t rest = n, from = 0;
        for (int axis = tensor->rank - 1; axis >= 0; axis--) {
            size_t extent = (size_t)tensor->shape[axis];
            from = from * extent + rest % extent;
            rest /= extent;
        }
        memcpy(ordered + n * size, data + from * size, size);
    }
    return ordered;
}

static hybrid_tensor read_npy(const char *path, hybrid_type wanted) {
    char header[MAX_HEADER];
    hybrid_tensor tensor;
    if (!(file = fopen(path, "rb"))) fail("cannot read %s: %s", path, strerror(errno));
    read_header(path, header);
    size_t size = read_type(path, field(header, "'descr'", path), &tensor);
    read_shape(path, field(header, "'shape'", path), &tensor);
    size_t count = elements(&tensor);
    char *data = read_data(path, count, size);
    fclose(file);
    file = NULL;
    if (*field(header, "'fortran_order'", path) == 'T') data = in_row_major_order(data, &tensor, size);
    tensor.data = data;
    if (tensor.type == HYBRID_BOOL) {
        for (size_t n = 0; n < count; n++) data[n] = data[n] != 0;
    } else if (tensor.type == HYBRID_STRING) {
        int64_t *numbers = (int64_t *)allocate(count, sizeof *numbers);
        for (size_t n = 0; n < count; n++) numbers[n] = numbered((uint32_t *)(data + n * size), size / 4);
        tensor.data = numbers, size = sizeof *numbers;
    } else if (tensor.type == HYBRID_FLOAT32 && wanted == HYBRID_BFLOAT16) { /* to the nearest, and a tie to even */
        uint16_t *halves = (uint16_t *)allocate(count, sizeof *halves);
        for (size_t n = 0; n < count; n++) {
            uint32_t bits = ((uint32_t *)data)[n];
            int is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
            halves[n] = (uint16_t)((is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
        }
        tensor.type = HYBRID_BFLOAT16, tensor.data = halves, size = sizeof *halves;
    }
    tensor.bytes = count * size;
    return tensor;
}

/* ---- Writing ---- */

static void write_npy(const char *path, hybrid_tensor tensor) {
    size_t count = elements(&tensor), width = 1;
    if (tensor.type == HYBRID_BFLOAT16) { /* as float32, since NumPy alone cannot read it */
        uint32_t *floats = (uint32_t *)allocate(count, sizeof *floats);
        for (size_t n = 0; n < count; n++) floats[n] = (uint32_t)((const uint16_t *)tensor.data)[n] << 16;
        tensor.type = HYBRID_FLOAT32, tensor.data = floats, tensor.bytes = count * sizeof *floats;
    } else if (tensor.type == HYBRID_STRING) {
        const int64_t *numbers = (const int64_t *)tensor.data;
        for (size_t n = 0; n < count; n++)
            if (spell(numbers[n], NULL) > width) width = spell(numbers[n], NULL);
        uint32_t *points = (uint32_t *)allocate(count, width * sizeof *points);
        for (size_t n = 0; n < count; n++) spell(numbers[n], points + n * width);
        tensor.data = points, tensor.bytes = count * width * sizeof *points;
    }
    if (tensor.rank > MAX_RANK) fail("%s would have more than %d axes", path, MAX_RANK);

    char header[MAX_HEADER];
    int used = tensor.type == HYBRID_STRING ? snprintf(header, MAX_HEADER, "{'descr': '<U%lu', ", (unsigned long)width)
                                            : snprintf(header, MAX_HEADER, "{'descr': '<%s', ", CODES[tensor.type]);
    used += snprintf(header + used, (size_t)(MAX_HEADER - used), "'fortran_order': False, 'shape': (");
    for (int axis = 0; axis < tensor.rank; axis++)
        used += snprintf(header + used, (size_t)(MAX_HEADER - used), "%lld, ", (long long)tensor.shape[axis]);
    used += snprintf(header + used, (size_t)(MAX_HEADER - used), ")}%*s\n", 63 - (used + 12) % 64, "");
    const unsigned char start[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, (unsigned char)used, (unsigned char)(used >> 8)};

    FILE *out = fopen(path, "wb");
    if (!out) fail("cannot write %s: %s", path, strerror(errno));
    int written = fwrite(start, sizeof start, 1, out) && fwrite(header, (size_t)used, 1, out) &&
                  fwrite(tensor.data, 1, tensor.bytes, out) == tensor.bytes;
    if (fclose(out) || !written) {
        int reason = errno;
        remove(path);
        fail("cannot write %s: %s", path, strerror(reason));
    }
}

/* ---- The model ---- */

static void run(const char *weights, int threads, char **paths) {
    hybrid_tensor inputs[@NAME@_input_count + 1], outputs[@NAME@_output_count + 1]; /* C has no empty arrays */
    hybrid_error error;
    memset(inputs, 0, sizeof inputs);
    for (int n = 0; n < @NAME@_input_count; n++) inputs[n] = read_npy(paths[n], @NAME@_input((size_t)n)->type);

    if (@NAME@_open(weights, threads, &context, &error) != HYBRID_OK ||
        @NAME@_run(context, inputs, @NAME@_input_count, outputs, @NAME@_output_count, &error) != HYBRID_OK)
        fail("%s (status %d)", error.message, (int)error.status);

    for (int n = 0; n < @NAME@_output_count; n++) {
        char path[32];
        snprintf(path, sizeof path, "output_%d.npy", n);
        write_npy(path, outputs[n]);
    }
}

/* In the current folder, or else beside the program. */
static const char *find_weights(const char *program) {
    static const char name[] = "@NAME@.weights";
    size_t folder = strlen(program);
    FILE *here = fopen(name, "rb");
    if (here) fclose(here);
    while (folder && (here || !strchr("/\\", program[folder - 1]))) folder--;
    char *path = (char *)allocate(folder + sizeof name, 1);
    memcpy(path, program, folder);
    memcpy(path + folder, name, sizeof name);
    return path;
}

int main(int count, char **arguments) {
    const char *weights = find_weights(arguments[0]);
    int threads = 0, paths = 0;
    for (int n = 1; n < count; n++) {
        if (!strcmp(arguments[n], "--weights") && n + 1 < count) {
            weights = arguments[++n];
        } else if (!strcmp(arguments[n], "--threads") && n + 1 < count) {
            size_t digits = strspn(arguments[++n], "0123456789");
            if (!digits || digits > 9 || arguments[n][digits]) fail("--threads: expected a count, got %s", arguments[n]);
            threads = atoi(arguments[n]);
        } else if (!strncmp(arguments[n], "--", 2)) {
            paths = -1;
            break;
        } else {
            arguments[1 + paths++] = arguments[n];
        }
    }
    if (paths != @NAME@_input_count) {
        fputs("usage: example [--weights FILE] [--threads COUNT]", stderr);
        for (int n = 0; n < @NAME@_input_count; n++) fprintf(stderr, " INPUT_%d.npy", n);
        fputs("\n", stderr);
        finish(2);
    }
    run(weights, threads, arguments + 1);
    finish(0);
}
