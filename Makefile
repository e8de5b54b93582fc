# make demo, make test and make test-full install what they need, and say so.

PREFIX ?= /usr
SLURM_RELEASE ?= $(shell slurmd -V 2>/dev/null | grep -oE '[0-9]+\.[0-9]+' | head -n 1)
PAM_DIR ?= $(firstword $(wildcard /usr/lib/$(shell uname -m)-linux-gnu/security) /usr/lib64/security)
SCENARIOS = cargo test --locked -q -p gpuguard-lab --test scenarios --
SCRIPTS = .ci/run ci/* tests/image/* $(filter-out %.conf,$(wildcard tests/guest/*))

.PHONY: build install install-built demo lint unit test test-full test-hardware fuzz prerequisites

build:
	ci/build $(SLURM_RELEASE)

install: build install-built

# Enables nothing: docs/install.md has the lines to add.
install-built:
	install -D -m 755 target/release/gpuguard $(DESTDIR)$(PREFIX)/bin/gpuguard
	install -D -m 4755 target/release/gpuguard-adopt $(DESTDIR)$(PREFIX)/bin/gpuguard-adopt
	install -D -m 644 target/release/libpam_gpuguard.so $(DESTDIR)$(PAM_DIR)/pam_gpuguard.so
	install -D -m 644 target/plugins/$(SLURM_RELEASE)/spank_gpuguard.so $(DESTDIR)$(PREFIX)/lib/gpuguard/spank_gpuguard.so
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/systemd/system slurm-conf-examples/gpuguard-fence.service
	sed -i 's|=/usr/bin/|=$(PREFIX)/bin/|' $(DESTDIR)$(PREFIX)/lib/systemd/system/gpuguard-fence.service

prerequisites:
	@ci/prerequisites

# SHELL_AS_ALICE=1 ends at her shell on the node.
demo: prerequisites
	ci/build 24.11
	cargo run --locked -q -p gpuguard-lab --bin demo -- $(if $(SHELL_AS_ALICE),--shell)

lint: prerequisites
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked -p gpuguard-lab --test scenarios -- -D warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	shellcheck $(SCRIPTS)

unit: prerequisites
	cargo test --locked -q --workspace

# ONLY="part-of-a-name --cell 26.05" narrows either of these.
test: lint unit
	ci/build 22.05 24.11 $(if $(ONLY),26.05)
	$(SCENARIOS) $(ONLY)

test-full: lint unit
	ci/build 22.05 24.11 26.05
	$(SCENARIOS) --full $(ONLY)

# As root, on a machine with an NVIDIA GPU. It needs neither Slurm nor QEMU.
test-hardware:
	cargo run --release --locked -q -p gpuguard-hardware-test

fuzz: prerequisites
	ci/fuzz $(SECONDS_EACH)
