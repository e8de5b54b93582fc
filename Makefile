# make demo, test, test-full, package and bench install what they need, and say so.

PREFIX ?= /usr
PAM_DIR ?= $(firstword $(wildcard /usr/lib/$(shell uname -m)-linux-gnu/security) /usr/lib64/security)
RELEASES = $(sort 22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05 $(SLURM_RELEASE))
BUILT ?= target/built
TO = $(DESTDIR)$(PREFIX)
UNITS = $(TO)/lib/systemd/system
TOOLS = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuguard-tools
SCENARIOS = cargo test --locked -q -p gpuguard-lab --test scenarios -- $(if $(SLURM),--slurm "$(SLURM)")
SCRIPTS = .ci/run ci/* packaging/deb/p* tests/image/* tests/host/* $(filter-out %.conf %/replay,$(wildcard tests/guest/*))
PYTHON = libraries/pbs/hook.py tests/guest/replay
export PATH := $(PATH):$(TOOLS)/python/bin:$(TOOLS)/deny/bin:$(TOOLS)/prometheus/usr/bin

.PHONY: build install install-built install-plugin package demo bench lint unit test test-full \
	test-pbs test-hardware fuzz prerequisites

build:
	ci/build $(RELEASES)

install: build install-built

# Enables nothing. The packages hold exactly these files.
install-built:
	install -D -m 755 $(BUILT)/gpuguard $(TO)/bin/gpuguard
	install -D -m $$([ -u $(TO)/bin/gpuguard-adopt ] && echo 4755 || echo 755) $(BUILT)/gpuguard-adopt $(TO)/bin/gpuguard-adopt
	install -D -m 644 $(BUILT)/libpam_gpuguard.so $(DESTDIR)$(PAM_DIR)/pam_gpuguard.so
	for release in $(RELEASES); do \
		install -D -m 644 -t $(TO)/lib/gpuguard/plugins/$$release $(BUILT)/plugins/$$release/spank_gpuguard.so || exit; done
	install -D -m 644 libraries/pbs/hook.py $(TO)/lib/gpuguard/pbs_hook.py
	ln -sfn /var/lib/gpuguard/spank_gpuguard.so $(TO)/lib/gpuguard/spank_gpuguard.so
	install -D -m 644 -t $(UNITS) packaging/*.service packaging/*.timer
	install -D -m 644 packaging/slurmd-drop-in.conf $(UNITS)/slurmd.service.d/gpuguard.conf
	install -D -m 644 packaging/tmpfiles.conf $(TO)/lib/tmpfiles.d/gpuguard.conf
	install -D -m 644 -t $(TO)/share/selinux/packages packaging/gpuguard.cil
	sed -i 's|/usr/bin/|$(PREFIX)/bin/|' $(UNITS)/gpuguard-*.service $(UNITS)/slurmd.service.d/gpuguard.conf
	for page in man/*; do \
		gzip -9n <$$page | install -D -m 644 /dev/stdin $(TO)/share/man/man$${page##*.}/$${page##*/}.gz || exit; done
	install -D -m 644 $(BUILT)/completions/bash $(TO)/share/bash-completion/completions/gpuguard
	install -D -m 644 $(BUILT)/completions/zsh $(TO)/share/zsh/$(ZSH_DIR)/_gpuguard
	install -D -m 644 $(BUILT)/completions/fish $(TO)/share/fish/vendor_completions.d/gpuguard.fish
	install -D -m 644 -t $(TO)/share/doc/gpuguard README.md SECURITY.md CONTRIBUTING.md LICENSE-*
	install -D -m 644 -t $(TO)/share/gpuguard packaging/gpuguard-alerts.yml
	install -D -m 644 -t $(TO)/share/doc/gpuguard/docs docs/*.md
	install -D -m 644 -t $(TO)/share/doc/gpuguard/slurm-conf-examples slurm-conf-examples/*
	[ -n "$(DESTDIR)" ] || sh packaging/deb/postinst configure "" $(PREFIX)

# Debian's zsh looks in the second only under /usr.
ZSH_DIR ?= $(if $(and $(filter /usr,$(PREFIX)),$(wildcard /etc/debian_version)),vendor-completions,site-functions)

# For a Slurm release that the installed gpuguard does not know.
install-plugin:
	ci/build $(or $(SLURM_RELEASE),$(error name the release, as in: make install-plugin SLURM_RELEASE=26.11))
	install -D -m 644 -t $(TO)/lib/gpuguard/plugins/$(SLURM_RELEASE) $(BUILT)/plugins/$(SLURM_RELEASE)/spank_gpuguard.so
	@echo "Restart slurmd to load it."

package: prerequisites
	ci/build --portable $(RELEASES)
	ci/package

prerequisites:
	@ci/prerequisites $(TOOLS)

# SHELL_AS_ALICE=1 ends at her shell on the node.
demo: package
	cargo run --locked -q -p gpuguard-lab --bin demo -- $(if $(SHELL_AS_ALICE),--shell)

# ONLY=PART runs one part; docs/performance.md names them.
bench: package
	cargo run --locked -q -p gpuguard-lab --bin bench -- $(ONLY)

lint: prerequisites
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked -p gpuguard-lab --test scenarios -- -D warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	cargo deny --locked check licenses bans sources
	shellcheck $(SCRIPTS)
	ruff check -q --no-cache $(PYTHON)
	ruff format -q --no-cache --check $(PYTHON)
	mypy --strict --ignore-missing-imports --cache-dir target/mypy libraries/pbs/hook.py
	ansible-lint -q --offline --profile production ansible/roles/gpuguard
	promtool check rules packaging/gpuguard-alerts.yml >/dev/null
	promtool test rules tests/alerts.yml >/dev/null
	! groff -man -t -ww -z man/* 2>&1 | grep .

unit: prerequisites
	cargo test --locked -q --workspace

# ONLY="part-of-a-name --cell 26.05" narrows either of these.
# SLURM=/opt/slurm runs them on that build of Slurm instead of Debian's.
test: lint unit package
	$(SCENARIOS) $(ONLY)

test-full: lint unit package
	$(SCENARIOS) --full $(ONLY)

# PBS=/opt/pbs is an installed OpenPBS, built on this machine's Debian release.
test-pbs: package
	$(SCENARIOS) --pbs "$(or $(PBS),$(error name an installed PBS, as in: make test-pbs PBS=/opt/pbs))" $(ONLY)

# As root, on a machine with an NVIDIA GPU. It needs neither Slurm nor QEMU.
test-hardware:
	cargo run --release --locked -q -p gpuguard-hardware-test

fuzz: prerequisites
	ci/fuzz $(SECONDS_EACH)
