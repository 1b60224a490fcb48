# `make` builds ./@name@suffix, for @platform. Set CC to choose the compiler.
@if cross_compiler
ifeq ($(origin CC),default)
ifeq ($(findstring @machine,$(shell $(CC) -dumpmachine)),)
CC = @cross_compiler
endif
endif
@end cross_compiler
CFLAGS ?= -O2 -std=c99 -Wall -Wextra

@name@suffix: main.c @name.h @name.o
	$(CC) $(CPPFLAGS) $(CFLAGS)@flags $(LDFLAGS) -o $@@ main.c @name.o -lm $(LDLIBS)

clean:
	rm -f @name@suffix

.PHONY: clean
# The object has no source here, so no built-in rule may try to remake it.
.SUFFIXES:
