# `make` builds @name.elf for an emulated @architecture, and `make run` runs it under QEMU:
#   make run FILES="IN.raw... OUT.raw..."
# For a board of your own, add @name.o and @name.h to its project, and start from main.c.
ifeq ($(origin CC),default)
CC = arm-none-eabi-gcc
endif
CFLAGS ?= -O2 -std=c99 -Wall -Wextra
FLOAT_ABI ?= @float_abi
QEMU ?= qemu-system-arm

@name.elf: main.c board.c board.ld @name.h @name.o
	$(CC) -mcpu=@architecture -mfloat-abi=$(FLOAT_ABI) $(CPPFLAGS) $(CFLAGS) -nostartfiles \
	    -Wl,-z,noexecstack -T board.ld $(LDFLAGS) -o $@@ main.c board.c @name.o $(LDLIBS)

run: @name.elf
	@@$(QEMU) -M @board -icount shift=0 -display none -chardev stdio,id=out \
	    -semihosting-config enable=on,chardev=out -kernel @name.elf -append "$(FILES)" </dev/null

clean:
	rm -f @name.elf

.PHONY: run clean
# The object has no source here, so no built-in rule may try to remake it.
.SUFFIXES:
