/* Runs @name once, on the host's files of raw bytes or else on zeros, and counts its instructions.
 * Start a program of your own from this one: only `infer` and its memory are needed.
 */
#include "@name.h"

void board_print(const char *text);
void board_print_number(uint64_t number);
int board_transfer(const char *path, void *data, size_t size, int writes);
uint64_t board_instructions(void (*work)(void));

enum { INPUTS = @{PREFIX}_INPUT_COUNT, TENSORS = INPUTS + @{PREFIX}_OUTPUT_COUNT };

/* C has no empty array. */
#define ROOM(size) ((size) ? (size) : 1)

static uint8_t workspace[ROOM(@{PREFIX}_WORKSPACE_SIZE)] __attribute__((aligned(@{PREFIX}_ALIGNMENT)));
@tensor_arrays
static void *const tensors[] = {@tensor_names};
static int status;

static void infer(void)
{
    const @{prefix}_memory memory = {.workspace = workspace, .workspace_size = sizeof workspace};
    status = @{prefix}_run(&memory@arguments);
}

static int fail(const char *subject, const char *problem)
{
    board_print(subject);
    board_print(problem);
    board_print("\n");
    return 1;
}

int main(int argc, char **argv)
{
    char **files = argc > 1 ? argv + 1 : NULL;
    if (files && argc - 1 != TENSORS) return fail("usage: ", "make run FILES=\"IN.raw... OUT.raw...\"");
    for (int i = 0; files && i < INPUTS; i++)
        if (!board_transfer(files[i], tensors[i], @{prefix}_tensor(i)->size, 0))
            return fail(files[i], ": it is absent, or lacks the size that @name.h gives");

    const uint64_t instructions = board_instructions(infer);
    if (status != @{PREFIX}_STATUS_OK) return fail("@name: ", @{prefix}_status_text(status));

    for (int i = INPUTS; files && i < TENSORS; i++)
        if (!board_transfer(files[i], tensors[i], @{prefix}_tensor(i)->size, 1))
            return fail(files[i], ": it cannot be written");
    board_print_number(instructions);
    board_print(" instructions\n");
    return 0;
}
