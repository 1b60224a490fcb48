/* The emulated board: its start, the host's files and console, and a count of instructions. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define SYST_CSR REGISTER(0xE000E010)
#define SYST_RVR REGISTER(0xE000E014)
#define SYST_CVR REGISTER(0xE000E018)

enum { OPEN = 1, CLOSE, PRINT = 4, WRITE, READ, LENGTH = 12, COMMAND = 21, EXIT = 24 };
enum { TO_READ = 1, TO_WRITE = 5, FINISHED = 0x20026, FAILED = 0x20023 };
enum { PERIOD = 1 << 24, KNOWN_LOOPS = 1000000, MOST_WORDS = 256 };

int main(int argc, char **argv);

/* Semihosting: the emulator, or a debugger, answers this breakpoint. */
static int host(int operation, const void *argument)
{
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

void board_print(const char *text) { host(PRINT, text); }

void board_print_number(uint64_t number)
{
    char text[24], *digit = text + sizeof text;
    *--digit = 0;
    do *--digit = (char)('0' + number % 10);
    while (number /= 10);
    board_print(digit);
}

/* Whether the file has, or now has, just these bytes. */
int board_transfer(const char *path, void *data, size_t size, int writes)
{
    uintptr_t words[3] = {(uintptr_t)path, writes ? TO_WRITE : TO_READ, strlen(path)};
    const int file = host(OPEN, words);
    if (file < 0) return 0;
    words[0] = (uintptr_t)file, words[1] = (uintptr_t)data, words[2] = size;
    const int fits = writes || (size_t)host(LENGTH, words) == size;
    const int left = fits ? host(writes ? WRITE : READ, words) : 1;
    return !host(CLOSE, words) && !left;
}

static volatile uint32_t periods;

static void count_period(void) { periods++; }

static uint64_t ticks_of(void (*work)(void))
{
    SYST_CSR = 0;
    SYST_RVR = PERIOD - 1;
    SYST_CVR = periods = 0;
    SYST_CSR = 7; /* on, with its interrupt, from the core's clock */
    work();
    const uint32_t left = SYST_CVR;
    SYST_CSR = 0;
    return (uint64_t)periods * PERIOD + (PERIOD - left) % PERIOD;
}

static void known_loop(void)
{
    uint32_t left = KNOWN_LOOPS;
    __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(left) : : "cc");
}

/* Under `-icount` the timer follows the instructions, and a loop of known length gives its rate. */
uint64_t board_instructions(void (*work)(void))
{
    const uint64_t ticks = ticks_of(work);
    return ticks * 2 * KNOWN_LOOPS / ticks_of(known_loop);
}

static void fault(void)
{
    board_print("the core faulted\n");
    host(EXIT, (void *)FAILED);
}

void reset(void)
{
    static char line[4096], *words[MOST_WORDS];
    uintptr_t request[2] = {(uintptr_t)line, sizeof line};
    int count = 0;
    CPACR |= 0xF << 20; /* the FPU and Helium, if it has them */
    __asm__ volatile("dsb\n isb");
    host(COMMAND, request);
    for (char *at = line; *at && count < MOST_WORDS;) {
        words[count++] = at;
        at += strcspn(at, " ");
        while (*at == ' ') *at++ = 0;
    }
    host(EXIT, (void *)(main(count, words) ? FAILED : FINISHED));
}

extern char stack_top[];
__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[15])(void);
} vectors = {stack_top, {reset, fault, fault, [14] = count_period}};
