# make run        delivers as walstep.env, walstep.toml or CONFIG=path says; with no such file, gives the demo
# make test       the format check, clippy and all tests; PG_BIN picks the Postgres
# make test-all   the tests on each supported Postgres
# make torture    strikes FAULTS (1000) faults at every sink, and judges the result; SEED repeats a run
# make mirrors    runs a mirror through random DDL, for SEEDS (100) seeds from SEED on
# make soak       a steady load for MINUTES (60); memory, threads and descriptors must stay flat
# make fuzz       fuzzes each parser for MINUTES (10)
# make bench      the benchmark, as Markdown; ONLY=copy,latency picks rows, and SCALE=0.1 shrinks them
# make install    copies the binary to PREFIX/bin, and man pages and completions to PREFIX/share
# make cron       prints the crontab line for this checkout
# make systemd    prints a unit that does the same

PREFIX ?= /usr/local
POSTGRES_VERSIONS ?= 14 15 16 17 18

# cron's PATH has neither rustup's folder nor Homebrew's.
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:/usr/local/bin:/opt/homebrew/bin
# Through `env`, because some makes look for a command in the PATH that they started with.
CARGO ?= env cargo

# Many tests spend their time waiting out a bound, so more of them run at once than there are cores.
test test-long test-all: export RUST_TEST_THREADS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 2)

# CI builds once, from nothing, so it would never use what a build keeps for the next or for a debugger.
ifeq ($(CI),true)
  test: export CARGO_INCREMENTAL ?= 0
  test: export CARGO_PROFILE_DEV_DEBUG ?= false
endif

BINARY := $(or $(CARGO_TARGET_DIR),target)/release/walstep
SOURCES := Cargo.toml Cargo.lock $(shell find src sql -type f ! -name '.*' ! -name '*[ ~]*')
SERVERS := sh tests/support/install-servers
# A mirror's tests cross from the oldest Postgres to the newest, and are left out if either is missing.
ACROSS_VERSIONS := OLDEST_PG_BIN=$$($(SERVERS) 14 || true) NEWEST_PG_BIN=$$($(SERVERS) 18 || true)

# Only a CONFIG that nobody named may be absent.
ifeq ($(origin CONFIG),undefined)
  FOUND := $(shell ls -d walstep.env walstep.toml 2>/dev/null)
  CONFIG := $(firstword $(FOUND) walstep.env)
  DEMO := $(if $(FOUND),,yes)
  ifneq ($(word 2,$(FOUND)),)
    $(shell test -t 2 && echo 'Using walstep.env. For walstep.toml, add CONFIG=walstep.toml.' >&2)
  endif
endif
# cron's shell leaves the ~ in CONFIG=~/file as it is.
export CONFIG_FILE := $(if $(filter ~/%,$(firstword $(CONFIG))),$(HOME)$(CONFIG:~/%=/%),$(CONFIG))

.PHONY: run build test test-long test-all torture mirrors soak bench fuzz install cron systemd
.SILENT:

run: $(BINARY)
ifdef DEMO
	$(SERVERS) demo
	exec $(BINARY) demo
else
	exec $(BINARY) run --config "$$CONFIG_FILE"
endif

build: $(BINARY)

# Quiet without a terminal, since cron mails any output. Touched, because cargo may find no work.
$(BINARY): $(SOURCES)
	$(CARGO) --version >/dev/null || { echo 'Building needs Rust: https://rustup.rs' >&2; exit 1; }
	$(CARGO) build --release --locked $$(test -t 2 || echo --quiet)
	touch $@

# The servers are installed while the code compiles.
test:
	$(CARGO) fmt --check
	{ $(SERVERS) && $(ACROSS_VERSIONS); } & \
	$(CARGO) clippy --locked --all-targets -- -D warnings && $(CARGO) test --locked --no-run; \
	compiled=$$?; wait $$! && exit $$compiled
	$(ACROSS_VERSIONS) $(CARGO) test --locked --no-fail-fast

# The tests that try many cases, a large size or a long wait.
test-long:
	$(SERVERS)
	$(ACROSS_VERSIONS) $(CARGO) test --locked --no-fail-fast --test suite -- --ignored
	$(CARGO) test --locked --test torture

test-all:
	$(SERVERS)
	for version in $(POSTGRES_VERSIONS); do \
	    echo "== Postgres $$version"; \
	    bin=$$($(SERVERS) $$version) && PG_BIN=$$bin $(ACROSS_VERSIONS) $(CARGO) test --locked --no-fail-fast \
	        --lib --test properties --test suite --test torture -- --include-ignored \
	        || failed="$$failed $$version"; \
	done; \
	test -z "$$failed" || { echo "Failed on Postgres$$failed" >&2; exit 1; }

torture: $(BINARY)
	$(SERVERS)
	WALSTEP_BIN=$(BINARY) SEED=$${SEED:-$$(date +%s)} FAULTS=$${FAULTS:-1000} \
	    $(CARGO) test --locked --test torture -- --nocapture under_faults

mirrors: $(BINARY)
	$(SERVERS)
	WALSTEP_BIN=$(BINARY) SEEDS=$${SEEDS:-100} $(ACROSS_VERSIONS) \
	    $(CARGO) test --locked --test suite -- --include-ignored mirror::random

soak: $(BINARY)
	$(SERVERS)
	WALSTEP_BIN=$(BINARY) $(CARGO) test --locked --test soak

# Optimised too, since the bare HTTP client and its server are in the benchmark itself.
bench: $(BINARY)
	$(SERVERS)
	WALSTEP_BIN=$(BINARY) $(CARGO) test --locked --release --test bench

fuzz:
	tests/fuzz/run

install: $(BINARY)
	bin="$(DESTDIR)$(PREFIX:~/%=$(HOME)/%)/bin"; \
	mkdir -p "$$bin" && install -m 755 $(BINARY) "$$bin/walstep" \
	    || { echo 'Try `sudo make install`, or `make install PREFIX=~/.local`' >&2; exit 1; }; \
	echo "Installed $$bin/walstep"
	set -e; share="$(DESTDIR)$(PREFIX:~/%=$(HOME)/%)/share"; \
	put() { file=$$share/$$1; shift; mkdir -p "$${file%/*}"; $(BINARY) "$$@" >"$$file"; }; \
	put bash-completion/completions/walstep completions bash; \
	put zsh/site-functions/_walstep completions zsh; \
	put fish/vendor_completions.d/walstep.fish completions fish; \
	put man/man1/walstep.1 man; \
	for command in $$($(BINARY) --help | sed -n '/^Commands:/,/^$$/s/^  \([a-z]*\) .*/\1/p'); do \
	    [ "$$command" = help ] || put "man/man1/walstep-$$command.1" man "$$command"; \
	done

# The line goes through `make run`, so a start after `git pull` has the new code.
cron: $(BINARY)
	$(BINARY) cron --make --config="$$CONFIG_FILE"

systemd: $(BINARY)
	$(BINARY) systemd --config="$$CONFIG_FILE"
