# Every target does its own set-up. Pass flags with ARGS, as in: make run ARGS="--ssh-listen 0.0.0.0:2222"

PYTHON ?= python3
# Tests often wait, so two workers for each core keep the cores busy. Each worker takes a whole file at a time.
WORKERS ?= 4
SIDE_BY_SIDE = --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
BIN := .venv/bin
# Containers and network namespaces need root. The images stay the caller's, and root leaves nothing in the checkout.
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo env PYTHONDONTWRITEBYTECODE=1 PYTEST_ADDOPTS='-p no:cacheprovider' \
	HYPOTHESIS_STORAGE_DIRECTORY=/var/cache/hopd-hypothesis \
	HOPD_IMAGE_DIR="$${HOPD_IMAGE_DIR:-$${XDG_DATA_HOME:-$$HOME/.local/share}/hopd/images}")

# Each is a Debian package, and a command or a file that shows that it is there.
RUN_NEEDS := qemu-system-x86:qemu-system-x86_64 qemu-utils:qemu-img bubblewrap:bwrap mmdebstrap:mmdebstrap \
	e2fsprogs:mke2fs fakeroot:fakeroot uidmap:newuidmap openssh-client:ssh \
	openssh-sftp-server:/usr/lib/openssh/sftp-server runc:runc \
	ca-certificates:update-ca-certificates debian-archive-keyring:/usr/share/keyrings/debian-archive-keyring.gpg
TEST_NEEDS := tmux:tmux git:git git-lfs:git-lfs rsync:rsync iproute2:ip nftables:nft chromium:chromium openssl:openssl \
	systemd:systemd-analyze docker-registry:docker-registry musl:/lib/ld-musl-x86_64.so.1 dnsmasq-base:dnsmasq \
	curl:curl
EXTENDED_NEEDS := firefox-esr:firefox-esr
BENCH_NEEDS := openssh-server:sshd

# --no-remove makes apt stop rather than take a package away. Debian's runc conflicts with Docker's containerd.io, which
# has a runc of its own: that one is found on the PATH, and used.
define install_missing
	@missing=; PATH="$$PATH:/usr/sbin:/sbin"; \
	for need in $(1); do \
		command -v "$${need#*:}" >/dev/null || [ -e "$${need#*:}" ] || missing="$$missing $${need%%:*}"; \
	done; \
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || missing="$$missing python3-venv"; \
	[ -n "$$missing" ] || exit 0; \
	sudo=; [ "$$(id -u)" = 0 ] || sudo=sudo; \
	if ! command -v apt-get >/dev/null || ! command -v $${sudo:-true} >/dev/null; then \
		echo "Install these first (the names are Debian's):$$missing" >&2; exit 1; \
	fi; \
	echo "Installing system packages:$$missing"; \
	$$sudo apt-get update -q && \
	$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-remove --no-install-recommends $$missing
endef

.PHONY: run demo check test test-all test-extended test-hosts test-cluster test-waits test-docker
.PHONY: bench soak fuzz lint format images packages test-packages
.NOTPARALLEL:

run: .venv/installed
	exec $(BIN)/hopd quickstart $(ARGS)

# The same, with the tutorial's script in place of a model.
demo: .venv/installed
	exec $(BIN)/hopd quickstart --demo $(ARGS)

# Needs no root, no images and, once .venv is there, no network.
check: lint
	$(BIN)/pytest --numprocesses 2 tests/unit tests/quick $(ARGS)

test: test-packages lint images
	$(BIN)/python -m tests.support.debian_mirror
	$(AS_ROOT) $(BIN)/pytest $(SIDE_BY_SIDE) -m 'not extended' $(ARGS)

test-all: test test-extended

# Installs, upgrades, other hosts' programs, and the tests that are repeated on VMs.
# Building a dev container in an emulated VM can take over four minutes while other tests share the cores.
test-extended: test-packages .venv/installed-dev .venv/installed-dcode .venv/installed-api-tools images
	$(call install_missing,$(EXTENDED_NEEDS))
	$(BIN)/python -m tests.support.wheels
	$(AS_ROOT) $(BIN)/python -m tests.support.local_model
	$(AS_ROOT) $(BIN)/python -m tests.support.debian_roots qemu-10
	$(AS_ROOT) env TEST_PATIENCE=600 $(BIN)/pytest $(SIDE_BY_SIDE) --timeout 1500 -m extended $(ARGS)

# The main job on every kind of host that the README names, KVM included.
test-hosts: test-packages .venv/installed-dev images
	$(BIN)/python -m tests.support.wheels
	$(AS_ROOT) $(BIN)/python -m tests.support.debian_roots qemu-10 qemu-11 kvm
	$(AS_ROOT) env TEST_PATIENCE=1200 $(BIN)/pytest tests/hosts/long_*.py $(ARGS)

# All of the cluster's tests. `test-all` runs only the short ones.
test-cluster: test-packages .venv/installed-dev images
	$(AS_ROOT) $(BIN)/pytest tests/cluster/test_*.py tests/cluster/long_*.py $(ARGS)

# Agents that are kept waiting for longer than their own timers.
test-waits: test-packages .venv/installed-dev images
	$(AS_ROOT) $(BIN)/pytest --timeout 1200 tests/system/long_waits.py $(ARGS)

# A Compose project with PostgreSQL.
test-docker: test-packages .venv/installed-dev images
	$(AS_ROOT) env TEST_PATIENCE=1200 $(BIN)/pytest --timeout 2400 tests/system/long_docker.py $(ARGS)

bench: .venv/installed-dev images
	$(call install_missing,$(BENCH_NEEDS))
	$(BIN)/python -m tests.support.wheels
	$(BIN)/python -m tests.bench.workload
	$(AS_ROOT) $(BIN)/python -m tests.bench $(ARGS)

soak: .venv/installed-dev images
	$(AS_ROOT) $(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/pip install --constraint requirements.txt atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -m tests.support.reference
	$(BIN)/python -m tests.support.sdk_options

images: .venv/installed
	$(BIN)/hopd catalog build

packages:
	$(call install_missing,$(RUN_NEEDS))

test-packages:
	$(call install_missing,$(RUN_NEEDS) $(TEST_NEEDS))

.venv/installed: pyproject.toml requirements.txt | packages
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "hopd needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --constraint requirements.txt --editable '.[dev]'
	touch $@

.venv/installed-dcode: requirements-dcode.txt .venv/installed
	$(PYTHON) -m venv .venv/dcode
	.venv/dcode/bin/pip install --no-deps --requirement requirements-dcode.txt --editable .
	touch $@

.venv/installed-api-tools: requirements-api-tools.txt .venv/installed
	$(PYTHON) -m venv .venv/api-tools
	.venv/api-tools/bin/pip install --no-deps --requirement requirements-api-tools.txt
	touch $@
