/* @name: a model compiled by relayq for @platform.
 * The processor needs: @features.
 *
 * The caller owns all memory. Sizes are in bytes, and tensors are dense, last axis fastest.
 */
#ifndef RELAYQ_BUNDLE_@{PREFIX}_H
#define RELAYQ_BUNDLE_@{PREFIX}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The three regions. Each starts at a multiple of the alignment; one of size 0 may be NULL. */
#define @{PREFIX}_ALIGNMENT @alignment
#define @{PREFIX}_WEIGHTS_SIZE @weights_size
#define @{PREFIX}_WORKSPACE_SIZE @workspace_size
#define @{PREFIX}_POOL_SIZE @pool_size

@if state
/* A fourth region, for @{prefix}_step. It holds no address, so memcpy gives a stream of its own. */
#define @{PREFIX}_STATE_SIZE @state_size

@end state
@if stack_size
/* The most that a call takes of the stack, without any interrupt's. */
#define @{PREFIX}_STACK_SIZE @stack_size

@end stack_size
#define @{PREFIX}_MAX_THREADS @max_threads
#define @{PREFIX}_INPUT_COUNT @input_count
#define @{PREFIX}_OUTPUT_COUNT @output_count

/* A tensor needs only the alignment of its elements. Where it has a scale, an element q stands
 * for (q - ZERO_POINT) * SCALE, or for (q - ZERO_POINT) * SCALES[i] at index i of the axis AXIS.
@if gives_shapes
 * SHAPE, ELEMENTS and SIZE are the largest that any call can have.
@end gives_shapes
 */
@tensor_macros

enum {
@statuses
};

typedef enum {
@types
} @{prefix}_type;

typedef struct {
    const void *weights; /* the contents of @name.weights.bin; calls may share them */
    size_t weights_size;
    void *workspace; /* one for each call in progress; it carries nothing between calls */
    size_t workspace_size;
    void *pool; /* from @{prefix}_start_threads, or NULL to use the calling thread alone */
} @{prefix}_memory;

@if sizes
@size_macros

/* The sizes of one call. Each is from 0 to its maximum. */
typedef struct {
@size_fields
} @{prefix}_sizes;

@end sizes
@if gives_shapes
/* The shapes that a call's tensors had; each is dense at its own. A call may be given NULL. */
typedef struct {
@shape_fields
} @{prefix}_shapes;

@end gives_shapes
@if sizes
/* The shapes that a call needs room for. One that the data decides is given at its largest. */
int @{prefix}_shapes_for(const @{prefix}_sizes *sizes, @{prefix}_shapes *shapes);

@end sizes
/* Computes the outputs. It allocates nothing, and may be called from several threads at once.
 * No output may overlap an input. Every function here returns @{PREFIX}_STATUS_OK on success.
 */
int @{prefix}_run(
    const @{prefix}_memory *memory@parameters);

@if state
/* The same, with these tensors kept in `state`:
@state_rows
 * With any status but OK, the state stays as it was. Sizes that only the state has are not read.
 */
int @{prefix}_step(
    const @{prefix}_memory *memory,
    void *state@step_parameters);

/* Starts a stream, from zeros and empty caches. Call it before the first step. */
int @{prefix}_reset_state(void *state);

/* Copies out one of the state's inputs, by its INDEX, and its shape. Either target may be NULL. */
int @{prefix}_read_state(const void *state, int index, void *data, int64_t *shape);

@end state
/* Checks the processor and every byte of the weights: call it once, after loading them.
 * @{prefix}_run checks the processor too, but only the weights' size and their build's stamp.
 */
int @{prefix}_check(const @{prefix}_memory *memory);

/* Starts `threads` - 1 workers, since the caller of @{prefix}_run works too. `pool` is
 * @{PREFIX}_POOL_SIZE bytes, which stay in place until @{prefix}_stop_threads has returned.
 */
int @{prefix}_start_threads(void *pool, int threads);

/* Ends the workers. No call may be using them. */
int @{prefix}_stop_threads(void *pool);

static inline const char *@{prefix}_status_text(int status)
{
    switch (status) {
@status_texts
    default: return "unknown status";
    }
}

typedef struct {
    const char *name; /* in UTF-8 */
    @{prefix}_type type;
    int rank;
    int64_t shape[@max_rank];
    size_t size;
    const float *scales; /* NULL unless the elements are quantized */
    int scale_count;
    int scale_axis; /* -1 unless there are several scales */
    int32_t zero_point;
} @{prefix}_tensor_info;

/* The inputs and then the outputs, in the order of the parameters; NULL after the last. */
static inline const @{prefix}_tensor_info *@{prefix}_tensor(int index)
{
@{scale_arrays}    static const @{prefix}_tensor_info tensors[] = {
@rows    };
    const int count = @{PREFIX}_INPUT_COUNT + @{PREFIX}_OUTPUT_COUNT;
    return index >= 0 && index < count ? &tensors[index] : NULL;
}

#ifdef __cplusplus
}
#endif

#endif
