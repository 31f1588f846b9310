# make install [PREFIX=/usr/local] [DESTDIR=] [PROFILE=release] [FEATURES=hip-link]
PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CBINDGEN ?= cbindgen
HEADER ?= include/pagequilt.h

target = $(shell $(CARGO) metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
version = $(shell $(CARGO) pkgid | sed 's/.*[\#@]//')
built = $(target)/$(PROFILE:dev=debug)
root = $(DESTDIR)$(PREFIX)

# make runs in this folder and the recipes quote their paths, so `.` and `~` would not be the caller's.
ifneq ($(filter-out /%,$(firstword $(PREFIX))),)
$(error PREFIX must be an absolute path, such as "$$HOME/.local", and not $(PREFIX))
endif

.PHONY: all install header

all:
	$(CARGO) build --profile $(PROFILE) --features "$(FEATURES)"

install: all
	install -D -m 644 -t "$(root)/include" include/pagequilt.h include/pagequilt.hpp
	install -D -m 644 -t "$(root)/include/pagequilt" include/pagequilt/*.hpp
	install -D -m 644 "$(built)/libpagequilt_c.a" "$(root)/lib/libpagequilt.a"
	install -D -m 755 "$(built)/libpagequilt_c.so" "$(root)/lib/libpagequilt.so.0"
	ln -sf libpagequilt.so.0 "$(root)/lib/libpagequilt.so"
	install -d "$(root)/lib/pkgconfig"
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@VERSION@|$(version)|' pagequilt.pc.in > "$(root)/lib/pkgconfig/pagequilt.pc"
	install -D -m 644 -t "$(root)/lib/cmake/pagequilt" cmake/pagequiltConfig.cmake
	sed 's|@VERSION@|$(version)|' cmake/pagequiltConfigVersion.cmake.in > "$(root)/lib/cmake/pagequilt/pagequiltConfigVersion.cmake"

header:
	$(CBINDGEN) --quiet --config cbindgen.toml --output "$(HEADER)" src/lib.rs
