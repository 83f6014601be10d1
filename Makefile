# Builds, checks and packages vshard. `make help` lists the targets.

TARANTOOL ?= tarantool
# The Lua that `module`, `install` and `rock` are for: 5.1 (Tarantool and LuaJIT) or 5.4.
# LuaRocks does not pass it, but passes headers that it has found to be of that version.
# Only Tarantool's own LuaRocks goes on without any, and the build needs none.
ifeq ($(origin LUA_INCDIR) $(notdir $(wildcard $(LUA_INCDIR)/lua.h)),command line lua.h)
override LUA_VERSION := \
	$(shell awk '$$2 == "LUA_VERSION_NUM" { print "5." $$3 % 100 }' '$(LUA_INCDIR)/lua.h')
endif
LUA_VERSION ?= 5.1

# One directory for all features, so that the dependencies they share are compiled once.
CARGO_TARGET_DIR ?= target
# Last, so that a tool which the machine already has is the one that runs.
export PATH := $(PATH):$(CURDIR)/.tools/bin

FEATURE_5.1 := luajit
FEATURE_5.4 := lua54
ifeq ($(FEATURE_$(LUA_VERSION)),)
$(error vshard builds for Lua 5.1 (Tarantool, LuaJIT) and Lua 5.4, not for "$(LUA_VERSION)")
endif

MODULE := build/$(LUA_VERSION)/vshard/native.so
COMMAND := build/bin/vshard
FEATURES := $(FEATURE_5.1) $(FEATURE_5.4) cli

# Directories are listed too: removing a file changes nothing else.
MODULE_SOURCES := build/optimisation Cargo.toml Cargo.lock $(wildcard build.rs .cargo/config.toml) \
	$(shell find src -path src/cli -prune -o -print)
COMMAND_SOURCES := $(MODULE_SOURCES) $(shell find src -path 'src/cli/*')
MANIFESTS := $(wildcard Cargo.toml fuzz/Cargo.toml)
LUA_DIRS := $(wildcard lua src tests examples benches)

# The release before this one, which the tests run beside it.
PREVIOUS_COMMIT := 28a890c
PREVIOUS_MODULE := build/previous/build/5.1/vshard/native.so

FUZZ_TARGETS ?= frames msgpack uri config
FUZZ_SECONDS ?= 600

ROCKSPEC := rockspec/vshard-0.1.42-1.rockspec
# A binary rock's name does not tell its Lua, so each Lua needs a directory.
ROCK_DIR := dist$(if $(filter 5.4,$(LUA_VERSION)),/lua5.4)
ROCK_TREE := $(CURDIR)/build/rock-$(LUA_VERSION)

.PHONY: help build module demo test lint lint-rust lint-lua test-rust test-lua format bench \
	applications chaos soak mutants scale fuzz rock rock-files install clean
.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
# Every feature's library has the same name in cargo's directory.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' Makefile

build: build/5.1/vshard/native.so build/5.4/vshard/native.so $(COMMAND) ## Build everything

module: $(MODULE) ## Build the module for LUA_VERSION alone

# It changes with the level, so that a build for tests is never installed or benchmarked.
build/optimisation: FORCE
	@mkdir -p build
	@level=$${CARGO_PROFILE_RELEASE_OPT_LEVEL:-3}; \
		[ "$$(cat $@ 2>/dev/null)" = "$$level" ] || echo "$$level" >$@

.PHONY: FORCE
FORCE:

# `install` makes a new file, so a process that has the old one loaded is unharmed.
build/%/vshard/native.so: $(MODULE_SOURCES)
	cargo build --release --lib --features $(FEATURE_$*) --target-dir '$(CARGO_TARGET_DIR)'
	install -D '$(CARGO_TARGET_DIR)/release/libvshard.so' $@

$(COMMAND): $(COMMAND_SOURCES)
	cargo build --release --bin vshard --features cli --target-dir '$(CARGO_TARGET_DIR)'
	install -D '$(CARGO_TARGET_DIR)/release/vshard' $@

.PHONY: previous
previous: ## Build the previous release from git history, unless VSHARD_PREVIOUS names one
	@if [ -z "$$VSHARD_PREVIOUS" ] && git cat-file -e '$(PREVIOUS_COMMIT)^{commit}' 2>/dev/null; then \
		$(MAKE) --no-print-directory --silent $(PREVIOUS_MODULE); \
	fi

# Its library gets another name, so it shares cargo's directory and overwrites nothing there.
$(PREVIOUS_MODULE): build/optimisation
	rm -rf build/previous
	mkdir -p build/previous
	git archive $(PREVIOUS_COMMIT) Cargo.toml Cargo.lock build.rs src lua | tar -x -C build/previous
	sed -i 's/^\[lib\]$$/&\nname = "previous"/' build/previous/Cargo.toml
	cargo build --locked --release --lib --features luajit \
		--manifest-path build/previous/Cargo.toml --target-dir '$(CARGO_TARGET_DIR)'
	install -D -s '$(CARGO_TARGET_DIR)/release/libprevious.so' $@

setup-%:
	@TARANTOOL='$(TARANTOOL)' scripts/setup.sh $*

demo: setup-run build/5.1/vshard/native.so ## Show a crash, a failover, a switchover and a rebalancing on a real cluster
	@LUA_PATH='$(CURDIR)/lua/?.lua;$(CURDIR)/lua/?/init.lua;;' \
		LUA_CPATH='$(CURDIR)/build/5.1/?.so;;' exec $(TARANTOOL) examples/demo.lua

# Optimising the library takes minutes, and no test measures speed.
test: export CARGO_PROFILE_RELEASE_OPT_LEVEL ?= 0
# One large crate keeps only one core busy, so the libraries are built beside the checks.
test: setup-test ## Install what is missing, then run every lint and test
	$(MAKE) build previous & builder=$$!; \
		$(MAKE) lint test-rust; status=$$?; wait $$builder && exit $$status
	$(MAKE) test-lua

lint: lint-rust lint-lua ## Check formatting, lints and Lua types

lint-rust: setup-lint
	set -e; for manifest in $(MANIFESTS); do cargo fmt --check --manifest-path $$manifest; done
	set -e; for feature in '' $(FEATURES); do \
		cargo clippy --locked --all-targets --features "$$feature" -- -D warnings; \
	done

lint-lua: setup-lint
	stylua --check $(LUA_DIRS)
	luacheck --quiet .
	scripts/check-types.sh

test-rust: ## Run the Rust tests
	cargo test --locked

test-lua: setup-suites build previous ## Run the Lua suites on real clusters; SUITE=text picks files
	$(TARANTOOL) tests/lua/run.lua $(SUITE)

test-all test-crud test-tarantool: export CARGO_PROFILE_RELEASE_OPT_LEVEL ?= 0
test-all: check-outside test-lua test-crud test-tarantool ## Run the Lua suites with Tarantool 3 and other packages, then the next two

test-crud: build/5.1/vshard/native.so ## Run crud's own suite; CRUD_TESTS=arguments are luatest's
	TARANTOOL='$(TARANTOOL)' tests/outside/run.sh crud $(CRUD_TESTS)

test-tarantool: build/5.1/vshard/native.so ## Run Tarantool's own tests that use vshard
	TARANTOOL='$(TARANTOOL)' tests/outside/run.sh tarantool

.PHONY: test-all test-crud test-tarantool check-outside
check-outside:
	@TARANTOOL='$(TARANTOOL)' tests/outside/run.sh check

format: setup-lint ## Format the Rust and the Lua
	set -e; for manifest in $(MANIFESTS); do cargo fmt --manifest-path $$manifest; done
	stylua $(LUA_DIRS)

bench: setup-run build/5.1/vshard/native.so ## Run the benchmarks
	$(TARANTOOL) benches/run.lua

applications: setup-run build/5.1/vshard/native.so ## Run generated applications on buckets that move, seeded by SEED
	$(TARANTOOL) tests/applications/run.lua

chaos: setup-run build/5.1/vshard/native.so ## Inject FAULTS real faults (1,000), seeded by SEED
	$(TARANTOOL) tests/chaos/run.lua

soak: ## Run the simulator on a million seeds; SEEDS=n changes that, SEED=n replays one run
	SEEDS=$(or $(SEEDS),1000000) \
		cargo test --locked --release --test simulator -- --nocapture every_seed

mutants: setup-run ## Plant bugs in a copy of the source, for the simulator to catch; ONLY=text picks some
	CARGO_TARGET_DIR='$(abspath $(CARGO_TARGET_DIR))' $(TARANTOOL) tests/simulator/mutants/run.lua

scale: ## Simulate 1,000 replicasets with a million buckets, and print the figures
	cargo test --locked --release --test simulator -- --nocapture --ignored thousand

fuzz: setup-fuzz ## Fuzz each of FUZZ_TARGETS for FUZZ_SECONDS
	set -e; for target in $(FUZZ_TARGETS); do \
		cargo fuzz run --sanitizer none --codegen-units 16 $$target -- \
			-max_total_time=$(FUZZ_SECONDS); \
	done

# Not `make --pack-binary-rock`: LuaRocks 3.8 has that install into the system's tree, and packs
# nothing.
rock: setup-rock rock-files ## Leave a binary rock for LUA_VERSION in dist/
	rm -rf '$(ROCK_TREE)'
	mkdir -p '$(ROCK_TREE)'
	set -e; glibc=$$(scripts/glibc.sh $(MODULE) $(COMMAND)); \
		needs="This binary rock needs glibc $$glibc or later."; \
		sed "s/Building needs .*/$$needs/" $(ROCKSPEC) >'$(ROCK_TREE)/$(notdir $(ROCKSPEC))'; \
		echo "$$needs"
	luarocks --lua-version=$(LUA_VERSION) --tree '$(ROCK_TREE)' make '$(ROCK_TREE)'/*.rockspec
	mkdir -p '$(ROCK_DIR)'
	cd '$(ROCK_DIR)' && luarocks --lua-version=$(LUA_VERSION) --tree '$(ROCK_TREE)' pack vshard

# The two passes of LuaRocks, which gives LUADIR, LIBDIR and BINDIR.
rock-files: $(MODULE) $(COMMAND)

install: rock-files
	$(foreach dir,LUADIR LIBDIR BINDIR,$(if $($(dir)),,$(error $(dir) is not set)))
	mkdir -p '$(LUADIR)'
	cp -R lua/. '$(LUADIR)'
	install -D -s $(MODULE) '$(LIBDIR)/vshard/native.so'
	install -D -s $(COMMAND) '$(BINDIR)/vshard'

clean: ## Remove what was built
	rm -rf build dist fuzz/target
	cargo clean
