/* Runs @name on files of raw bytes. Start a program of your own from this one. */
#define _DEFAULT_SOURCE

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef _WIN32
#define posix_memalign(memory, alignment, size) !(*(memory) = _aligned_malloc(size, alignment))
#define realpath(given, path) _fullpath(path, given, PATH_MAX)
#define free _aligned_free
#define SEPARATOR '\\'
#else
#include <sys/mman.h>
#define SEPARATOR '/'
#endif

#include "@name.h"

enum { INPUTS = @{PREFIX}_INPUT_COUNT, TENSORS = INPUTS + @{PREFIX}_OUTPUT_COUNT };
enum { HUGEPAGE = 2 << 20 };
@if sizes

static @{prefix}_sizes sizes;
static const struct { const char *name; int64_t *value, most; } options[] = {
@size_rows
};
enum { SIZES = sizeof options / sizeof *options };
@end sizes
@if gives_shapes

static @{prefix}_shapes shapes;
static const int64_t *const shape_of[] = {
@shape_rows
};
@end gives_shapes

static void usage(void)
{
    fprintf(stderr,
            "usage: @name [-w WEIGHTS] [-t THREADS] [-r REPEATS] IN.raw... OUT.raw...\n"
            "  -w  the weights (default: @name.weights.bin beside this program)\n"
            "  -t  the number of threads, from 1 to %d (default: the most)\n"
            "  -r  run this many more times, and print the median time\n",
            @{PREFIX}_MAX_THREADS);
@if sizes
    for (int i = 0; i < SIZES; i++)
        fprintf(stderr, "  -s %s=N  a size, up to %lld (default: the most)\n", options[i].name,
                (long long)options[i].most);
@end sizes
    for (int i = 0; i < TENSORS; i++) {
        const @{prefix}_tensor_info *tensor = @{prefix}_tensor(i);
        fprintf(stderr, "%s %s: %zu bytes\n", i < INPUTS ? "input" : "output", tensor->name,
                tensor->size);
    }
    exit(2);
}

static void fail(const char *subject, const char *problem)
{
    fprintf(stderr, "@name: %s: %s\n", subject, problem);
    exit(1);
}

static void require(int status)
{
    if (status != @{PREFIX}_STATUS_OK) {
        fprintf(stderr, "@name: %s (status %d)\n", @{prefix}_status_text(status), status);
        exit(1);
    }
}

static int count(const char *text, long most)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > most) usage();
    return (int)number;
}

@if sizes
static void set_size(const char *text)
{
    for (int i = 0; i < SIZES; i++) {
        size_t length = strlen(options[i].name);
        if (strncmp(text, options[i].name, length) || text[length] != '=') continue;
        char *end;
        *options[i].value = strtoll(text + length + 1, &end, 10);
        if (!*end && end > text + length + 1) return;
    }
    usage();
}

@end sizes
static size_t size_of(int index)
{
    const @{prefix}_tensor_info *tensor = @{prefix}_tensor(index);
    size_t size = tensor->size;
@if gives_shapes
    for (int axis = 0; size && axis < tensor->rank; axis++)
        size = size / tensor->shape[axis] * shape_of[index][axis];
@end gives_shapes
    return size;
}

@if gives_shapes
static void print_shape(int index)
{
    const @{prefix}_tensor_info *tensor = @{prefix}_tensor(index);
    printf("%s: [", tensor->name);
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)shape_of[index][axis]);
    puts("]");
}

@end gives_shapes
/* A large region is quicker to fill and to read in huge pages. */
static void *allocate(size_t size)
{
    void *memory;
    int large = size >= HUGEPAGE;
    if (posix_memalign(&memory, large ? HUGEPAGE : @{PREFIX}_ALIGNMENT, size ? size : 1))
        fail("cannot allocate", strerror(ENOMEM));
#ifdef MADV_HUGEPAGE
    if (large) madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

static void *load(const char *path, size_t size, const char *advice)
{
    void *data = allocate(size);
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, strerror(errno));
    int fits = fread(data, 1, size, file) == size && fgetc(file) == EOF;
    if (ferror(file)) fail(path, strerror(errno));
    if (!fits) {
        fprintf(stderr, "@name: %s: expected %zu bytes: %s\n", path, size, advice);
        exit(1);
    }
    fclose(file);
    return data;
}

static void save(const char *path, const void *data, size_t size)
{
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file)) fail(path, strerror(errno));
}

static const char *beside(const char *program, const char *file)
{
    static char path[PATH_MAX + FILENAME_MAX];
#ifdef __linux__
    if (!access("/proc/self/exe", F_OK)) program = "/proc/self/exe";
#endif
    if (!realpath(program, path)) return file;
    strcpy(strrchr(path, SEPARATOR) + 1, file);
    return path;
}

static void run(const @{prefix}_memory *memory, void **tensors)
{
    require(@{prefix}_run(memory@arguments));
}

static double milliseconds(void)
{
#ifdef _WIN32
    return clock() * 1e3 / CLOCKS_PER_SEC; /* there it is the time on the wall */
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
#endif
}

static int compare(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(const @{prefix}_memory *memory, void **tensors, int repeats)
{
    double *times = allocate(repeats * sizeof *times);
    for (int i = 0; i < repeats; i++) {
        double start = milliseconds();
        run(memory, tensors);
        times[i] = milliseconds() - start;
    }
    qsort(times, repeats, sizeof *times, compare);
    printf("%.6f ms\n", times[repeats / 2]);
    free(times);
}

int main(int argc, char **argv)
{
    const char *path = beside(argv[0], "@name.weights.bin");
    int threads = @{PREFIX}_MAX_THREADS, repeats = 0;
@if sizes
    for (int i = 0; i < SIZES; i++) *options[i].value = options[i].most;
@end sizes
    for (int option; (option = getopt(argc, argv, "w:t:r:@size_option")) != -1;) {
        if (option == 'w') path = optarg;
        else if (option == 't') threads = count(optarg, @{PREFIX}_MAX_THREADS);
        else if (option == 'r') repeats = count(optarg, INT_MAX);
@if sizes
        else if (option == 's') set_size(optarg);
@end sizes
        else usage();
    }
    if (argc - optind != TENSORS) usage();
    char **files = argv + optind;

    void *weights = NULL;
    if (@{PREFIX}_WEIGHTS_SIZE > 0) /* otherwise they are in the object */
        weights = load(path, @{PREFIX}_WEIGHTS_SIZE,
                       @{prefix}_status_text(@{PREFIX}_STATUS_WRONG_WEIGHTS));
    @{prefix}_memory memory = {
        .weights = weights,
        .weights_size = @{PREFIX}_WEIGHTS_SIZE,
        .workspace = allocate(@{PREFIX}_WORKSPACE_SIZE),
        .workspace_size = @{PREFIX}_WORKSPACE_SIZE,
        .pool = allocate(@{PREFIX}_POOL_SIZE),
    };
    require(@{prefix}_check(&memory));

@if sizes
    require(@{prefix}_shapes_for(&sizes, &shapes));
@end sizes
    void *tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        size_t size = @first_size;
        tensors[i] = i < INPUTS ? load(files[i], size, "see the shape and type in @name.h")
                                : allocate(size);
    }

    require(@{prefix}_start_threads(memory.pool, threads));
    run(&memory, tensors);
    for (int i = INPUTS; i < TENSORS; i++) save(files[i], tensors[i], size_of(i));
@if gives_shapes
    for (int i = INPUTS; i < TENSORS; i++) print_shape(i);
@end gives_shapes
    if (repeats) measure(&memory, tensors, repeats);
    require(@{prefix}_stop_threads(memory.pool));

    for (int i = 0; i < TENSORS; i++) free(tensors[i]);
    free(memory.pool);
    free(memory.workspace);
    free(weights);
    return 0;
}
