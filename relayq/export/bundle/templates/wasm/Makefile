# `make` links @name.wasm, and `make run FILES="IN.raw... OUT.raw..."` runs it under Node.
# From C, with Emscripten or the WASI SDK, link @name.o and include @name.h instead.
WASM_LD ?= wasm-ld
NODE ?= node

@name.wasm: @name.o
	$(WASM_LD) --no-entry --allow-undefined --stack-first -z stack-size=1048576 \
	    @exports $(LDFLAGS) -o $@@ @name.o

run: @name.wasm
	@@$(NODE) main.mjs $(FILES)

clean:
	rm -f @name.wasm

.PHONY: run clean
# The object has no source here, so no built-in rule may try to remake it.
.SUFFIXES:
