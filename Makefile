# Each target makes the environment that it needs.
#   PYTHON        the interpreter to build it from
#   DJANGO        a series such as 5.2; by default the newest that PYTHON supports
#   DATABASE_URL  postgres://... or mysql://...; by default SQLite
#   PROCESSES     how many tests run at once; by default 4
#   SERVERS       the folder for the servers that `make servers` fetches
#   ARGS          more arguments for pytest, the benchmark or the chaos run

PYTHON ?= python3
PROCESSES ?= 4
SERVERS ?= /tmp/queuety-servers
VENV ?= .venv$(if $(DJANGO),-django$(DJANGO))
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
DRIVER := $(if $(filter postgres%,$(DATABASE_URL)),postgres,$(if $(filter mysql%,$(DATABASE_URL)),mysql))
INSTALLED := $(VENV)/.base $(if $(DRIVER),$(VENV)/.extra-$(DRIVER))

# Tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo admin screenshot test chaos lint docs newcomer bench servers systemd

demo: $(INSTALLED) $(VENV)/.group-example
	@$(BIN)/python manage.py demo

admin: $(INSTALLED) $(VENV)/.group-example
	@$(BIN)/python manage.py demo_admin $(ARGS)

# Redraws the README's picture. It needs Chromium on the PATH.
screenshot: $(INSTALLED) $(VENV)/.group-test
	$(BIN)/pytest -q tests/admin/test_browser.py -k every_page --screenshots build/screenshots
	cp build/screenshots/readme.png docs/admin.png

# Installs what the tests need on every database, so that several runs can then share it.
install: $(INSTALLED) $(VENV)/.group-test $(VENV)/.extra-postgres $(VENV)/.extra-mysql

test: $(INSTALLED) $(VENV)/.group-test
	$(BIN)/pytest -q --numprocesses $(PROCESSES) --dist worksteal $(ARGS)

chaos: $(INSTALLED) $(VENV)/.group-test
	$(BIN)/pytest -q --long -rP --show-capture=stdout tests/chaos tests/worker/test_outages.py -k "chaos or crash" $(ARGS)

lint: $(INSTALLED) $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED) $(VENV)/.group-lint
	$(BIN)/mkdocs build

# ARGS is wheel or git.
newcomer:
	$(PYTHON) tests/newcomer.py $(or $(ARGS),wheel) $(DJANGO)

# Fetches the newest MySQL, MariaDB and PostgreSQL from Debian, and starts them. ARGS=stop stops them.
servers:
	@tests/debian/servers.sh $(SERVERS) $(ARGS)

# Boots the example's unit under a real systemd, in a virtual machine.
systemd: $(INSTALLED) $(VENV)/.group-example
	tests/debian/systemd.sh $(VENV)

# The peers need Python 3.13.
bench: .venv-bench/.peers
	$(if $(MARIADB)$(MYSQL),.venv-bench/bin/python -m pip install --quiet mysqlclient)
	cd benchmarks && ../.venv-bench/bin/python run.py $(if $(POSTGRES),--postgres $(POSTGRES)) \
		$(if $(MARIADB),--mariadb $(MARIADB)) $(if $(MYSQL),--mysql $(MYSQL)) \
		$(if $(REDIS),--redis $(REDIS)) $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --editable . $(if $(DJANGO),"Django~=$(DJANGO).0")
	@touch $@

$(VENV)/.extra-%: $(VENV)/.base
	$(PIP) --editable ".[$*]"
	@touch $@

$(VENV)/.group-%: $(VENV)/.base
	$(PIP) --group $*
	@touch $@

.venv-bench/.peers: benchmarks/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable . -r benchmarks/requirements.txt
	@touch $@
