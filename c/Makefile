# Builds and installs Farleaf's C library:
#
#     make && sudo make install
#
# FEATURES=rdma adds the RDMA fabric. `install` builds nothing, so root needs no Rust.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
CARGO_TARGET_DIR ?= ../target
# Where `install` finds what cargo built.
BUILT ?= $(CARGO_TARGET_DIR)/release
HEADER ?= include/farleaf.h

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
# build.rs gives the library this name.
soname := libfarleaf.so.0
cbindgen_version := 0.29.4
tools := $(CARGO_TARGET_DIR)/cbindgen-$(cbindgen_version)

# The installed files find each other by relative paths, so the tree may be moved.
libdir := $(DESTDIR)$(LIBDIR)
lib_to_include := $(shell realpath -ms --relative-to='$(LIBDIR)' '$(INCLUDEDIR)')
fill := sed -e 's|@VERSION@|$(version)|' -e 's|@LIB_TO_INCLUDE@|$(lib_to_include)|'

.PHONY: all install header

all:
	cargo build --locked --release --target-dir '$(CARGO_TARGET_DIR)' --features '$(FEATURES)'

install:
	@test -f '$(BUILT)/libfarleaf_c.so' || { echo 'run make first' >&2; exit 1; }
	install -d '$(DESTDIR)$(INCLUDEDIR)' '$(libdir)/pkgconfig' '$(libdir)/cmake/farleaf'
	install -m 644 include/farleaf.h '$(DESTDIR)$(INCLUDEDIR)'
	install -m 644 '$(BUILT)/libfarleaf_c.a' '$(libdir)/libfarleaf.a'
	install -m 755 '$(BUILT)/libfarleaf_c.so' '$(libdir)/libfarleaf.so.$(version)'
	ln -sf libfarleaf.so.$(version) '$(libdir)/$(soname)'
	ln -sf $(soname) '$(libdir)/libfarleaf.so'
	$(fill) templates/farleaf.pc | install -m 644 /dev/stdin '$(libdir)/pkgconfig/farleaf.pc'
	for name in farleaf-config.cmake farleaf-config-version.cmake; do \
		$(fill) templates/$$name | install -m 644 /dev/stdin '$(libdir)/cmake/farleaf/'$$name || exit; \
	done

header:
	test -x '$(tools)/bin/cbindgen' || \
		cargo install --quiet --locked --debug --root '$(tools)' cbindgen@$(cbindgen_version)
	'$(tools)/bin/cbindgen' --quiet --config cbindgen.toml --output '$(HEADER)' src/lib.rs
