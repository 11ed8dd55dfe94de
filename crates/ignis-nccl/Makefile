# Builds and installs the C library, on Linux and macOS. docs/installing.md describes the variables.
#
#   make && sudo make install
#   make install PREFIX="$HOME/.local"

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
PKGCONFIGDIR ?= $(LIBDIR)/pkgconfig
LICENSEDIR ?= $(PREFIX)/share/licenses/ignis-nccl
PROFILE ?= release
CARGO ?= cargo

# A package of this crate has no workspace above it.
root := $(if $(wildcard Cargo.toml.orig),.,../..)
BUILD_DIR ?= $(root)/target/c-library
# This build has a versioned name, so it must not replace the library in target/release.
CARGO_TARGET_DIR ?= $(BUILD_DIR)/cargo
output := $(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(root)/Cargo.toml | head -n 1)
# Raise this only if programs that were linked with an earlier release would break.
abi := 0

system := $(shell uname -s)
ifeq ($(system),Linux)
link_name := libignis_nccl.so
soname := $(link_name).$(abi)
real_name := $(link_name).$(version)
else ifeq ($(system),Darwin)
link_name := libignis_nccl.dylib
soname := libignis_nccl.$(abi).dylib
real_name := libignis_nccl.$(version).dylib
# The install name begins with @rpath, so each program must say where the library is.
rpath := -Wl,-rpath,$${libdir}
else
$(error This Makefile is for Linux and macOS. On Windows, run `cargo build --release -p ignis-nccl` and copy the DLL)
endif

$(foreach name,PREFIX LIBDIR INCLUDEDIR,$(if $(filter-out /%,$($(name))),\
    $(error $(name) must be an absolute path with no spaces, and is "$($(name))")))

# Folders under the prefix are written from it, so that pkg-config can follow a tree that has moved.
from_prefix = $(patsubst $(PREFIX)/%,$${prefix}/%,$(1))

.PHONY: all install uninstall

all:
	CDYLIB_SONAME=$(soname) $(CARGO) build --profile $(PROFILE) --target-dir "$(CARGO_TARGET_DIR)" $(CARGO_FLAGS)
	mkdir -p "$(BUILD_DIR)"
	cp "$(CARGO_TARGET_DIR)/$(CARGO_BUILD_TARGET)/$(output)/$(link_name)" "$(BUILD_DIR)/$(real_name)"

# Root seldom has cargo, and would leave files that the user cannot replace, so nothing is built under sudo.
install: $(if $(SUDO_USER),,all)
	@test -e "$(BUILD_DIR)/$(real_name)" || { echo "the library is not built; run make first" >&2; exit 1; }
	umask 022 && mkdir -p "$(DESTDIR)$(LIBDIR)" "$(DESTDIR)$(INCLUDEDIR)/ignis" "$(DESTDIR)$(PKGCONFIGDIR)" \
	    "$(DESTDIR)$(LICENSEDIR)"
	install -m 755 "$(BUILD_DIR)/$(real_name)" "$(DESTDIR)$(LIBDIR)"
	ln -sf $(real_name) "$(DESTDIR)$(LIBDIR)/$(soname)"
	ln -sf $(soname) "$(DESTDIR)$(LIBDIR)/$(link_name)"
	install -m 644 include/nccl.h "$(DESTDIR)$(INCLUDEDIR)/ignis"
	install -m 644 $(root)/LICENSE-APACHE $(root)/LICENSE-MIT "$(DESTDIR)$(LICENSEDIR)"
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(call from_prefix,$(LIBDIR))|' \
	    -e 's|@INCLUDEDIR@|$(call from_prefix,$(INCLUDEDIR))|' -e 's|@VERSION@|$(version)|' \
	    -e 's|@RPATH@|$(rpath)|' ignis-nccl.pc.in >"$(DESTDIR)$(PKGCONFIGDIR)/ignis-nccl.pc"
	chmod 644 "$(DESTDIR)$(PKGCONFIGDIR)/ignis-nccl.pc"

uninstall:
	rm -f $(foreach name,$(real_name) $(soname) $(link_name),"$(DESTDIR)$(LIBDIR)/$(name)") \
	    "$(DESTDIR)$(INCLUDEDIR)/ignis/nccl.h" "$(DESTDIR)$(PKGCONFIGDIR)/ignis-nccl.pc" \
	    "$(DESTDIR)$(LICENSEDIR)/LICENSE-APACHE" "$(DESTDIR)$(LICENSEDIR)/LICENSE-MIT"
	rmdir "$(DESTDIR)$(INCLUDEDIR)/ignis" "$(DESTDIR)$(LICENSEDIR)" 2>/dev/null || true
