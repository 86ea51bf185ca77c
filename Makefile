# Every target does its own set-up: uv goes into .tools, the project into .venv.
PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
READY := .venv/.ready

# The tests start hundreds of interpreters. Without bytecode, each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: simulate crash demo test test-slow lint format

demo: $(READY)
	@$(BIN)/pullcord demo

# On the model that PULLCORD_MODEL or pullcord.toml names, or else on a local one.
.PHONY: chat
chat: $(READY)
	@$(BIN)/pullcord chat --or-local

# Three workers keep two cores busy, since tests also wait.
test: $(READY)
	$(BIN)/pytest -q -n 3 --quick

# The rest of the suite.
test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --slow

SEEDS ?= 100000
RUNTIME_SEEDS ?= 10000
simulate: $(READY)
	$(BIN)/python -m tests.simulation --seeds $(SEEDS)
	$(BIN)/python -m tests.simulation --runtimes --seeds $(RUNTIME_SEEDS)

# Random stops, judged from outside. `make test` has short runs of each.
.PHONY: stress
stress: $(READY)
	$(BIN)/python -m tests.work.interrupt.stress_interrupts 3000
	$(BIN)/python -m tests.work.owned.stress_nesting 5000
	$(BIN)/python -m tests.work.owned.stress_sharing 5000
	$(BIN)/python -m tests.runtime.api.stress_forks 100

.PHONY: stress-checkpoints
stress-checkpoints: $(READY)
	CHECKPOINT_SEEDS=100 $(BIN)/pytest -q -n 2 tests/runtime/log/test_checkpoints.py -k full_replay

.PHONY: stress-undo
stress-undo: $(READY)
	$(BIN)/python -m tests.tools.workspaces.stress_undo --turns 1000

KILLS ?= 200
crash: $(READY)
	$(BIN)/python -m tests.durability.crashes --kills $(KILLS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Pullcord needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

$(READY): pyproject.toml uv.lock | $(UV)
	$(UV) sync --quiet --frozen --inexact --python $(PYTHON)
	@touch $@

# The tests against a real model. A llama-server on PATH is used if there is one.
WEIGHTS := .tools/smollm2-135m.gguf
LLAMA := $(or $(shell command -v llama-server),.tools/llama/bin/llama-server)
LLAMA_PACKAGE := $(if $(filter Darwin,$(shell uname)),llama.cpp,llama.cpp=*=cpu*)
NEWEST := .tools/python3.14/bin/python

.PHONY: test-real test-newest-python test-all-pythons

test-real: $(READY) $(LLAMA) $(WEIGHTS)
	$(BIN)/pytest -q -m real tests/real

# Threads are interrupted by one mechanism on 3.11 and by another from 3.12 on.
test-newest-python: $(NEWEST) | $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/venv3.14 $(UV) run --quiet --frozen --python $(NEWEST) \
		pytest -q -n 2 tests/work tests/fuzz

# The whole suite on each, one after another. With `make -k`, a failure does not hide the later ones.
PYTHONS := 3.11 3.12 3.13 3.14
test-all-pythons: $(PYTHONS:%=test-python%)

.PHONY: $(PYTHONS:%=test-python%)
$(PYTHONS:%=test-python%): test-python%: .tools/python%/bin/python | $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/venv$* $(UV) run --quiet --frozen --python $< pytest -q -n 2

# The suite's core on the lowest and the newest dependencies. `ARGS=--help` lists the options.
.PHONY: test-bounds test-bounds-short
test-bounds: $(READY)
	$(BIN)/python -m tests.bounds --uv $(UV) $(ARGS)

test-bounds-short: $(READY)
	$(BIN)/python -m tests.bounds --uv $(UV) --only lowest --short

.tools/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "Put llama.cpp's llama-server on PATH, or install micromamba so that make can fetch it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/llama --override-channels -c conda-forge '$(LLAMA_PACKAGE)'

.tools/python%/bin/python:
	@command -v micromamba >/dev/null || { echo "Install micromamba so that make can fetch Python $*." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/python$* --override-channels -c conda-forge python=$*

$(WEIGHTS): tests/real/make_model.py | $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/convert $(UV) run --quiet --frozen --only-group real \
		--python $(PYTHON) python $< $@

# Thirty tasks with a judge of replies that were misread in silence. SIZE is 135M, 360M or 1.7B.
SIZE ?= 360M
TASK_WEIGHTS := .tools/tasks-$(SIZE).gguf
.PHONY: real-tasks
real-tasks: $(READY) $(LLAMA) $(TASK_WEIGHTS)
	$(BIN)/python -m tests.real.tasks $(TASK_WEIGHTS) $(ARGS)

$(TASK_WEIGHTS): tests/real/make_model.py | $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/convert $(UV) run --quiet --frozen --only-group real \
		--python $(PYTHON) python $< $@ $(SIZE)

# `make bench ONLY="calls streams"` runs those sections. BENCH_PYTHONS="..." names more interpreters.
.PHONY: bench
bench: $(READY)
	@$(BIN)/python -m benchmarks $(ONLY)

# Each peer has an environment of its own, so that none imports what another brought along.
# `make bench-peers ARGS=--help` lists the options.
PEER_NEEDS := benchmarks/peers/requirements
PEERS := $(patsubst $(PEER_NEEDS)/%.in,.tools/peers/%/.ready,$(wildcard $(PEER_NEEDS)/*.in))

.PHONY: bench-peers pin-peers
bench-peers: $(READY) $(PEERS)
	@$(BIN)/python -m benchmarks.peers $(ARGS)

.tools/peers/%/.ready: $(PEER_NEEDS)/%.in $(PEER_NEEDS)/pins.txt | $(READY)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) -r $< -c $(PEER_NEEDS)/pins.txt
	@touch $@

pin-peers: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		$(PEER_NEEDS)/*.in -o $(PEER_NEEDS)/pins.txt

.PHONY: test-install docs

test-install: $(READY)
	$(BIN)/pytest -q -m install tests/install tests/tools/test_plugins.py

# The examples of the released commit, from git's history, on today's code. CI runs those that
# start no interpreter, and the README's.
.PHONY: test-released test-released-short
test-released: $(READY)
	$(BIN)/pytest -q -n 2 tests/upgrade/released_examples.py

test-released-short: $(READY)
	$(BIN)/pytest -q tests/upgrade/released_examples.py -k "README or not (block_runs or programs)"

.PHONY: test-apps

# The examples on gunicorn, Celery and a Jupyter kernel, the batch, and both type checkers.
test-apps: $(READY)
	$(BIN)/pytest -q -n 3 -m apps tests/apps tests/core/ledger

# These libraries are large and start threads of their own, so the other tests run without them.
.PHONY: test-data
test-data: $(READY)
	$(UV) run --quiet --no-sync --with polars==2.2.0 --with pyarrow==27.0.0 --with xarray==2026.9.0 \
		python -m pytest -q tests/tools/values/data_libraries.py

.PHONY: test-browser

# The console, in the Chromium on PATH.
test-browser: $(READY)
	$(BIN)/pytest -q -n 2 -m browser tests/server/console

# All that is drawn from the code. Tests fail while any of it is stale.
docs: $(READY)
	$(BIN)/python -m tests.core.ledger.table
	$(BIN)/python -m tests.models.dialects.parity
	$(BIN)/python -m tests.turn.diagram
	$(BIN)/python -m tests.surface.record

# Other people's MCP code: the reference server, and both lines of the conformance suite.
MCP_PEERS := .tools/mcp/.ready
MCP_PACKAGES := @modelcontextprotocol/server-everything@2026.8.31 \
	conformance-stable@npm:@modelcontextprotocol/conformance@0.1.16 \
	conformance-next@npm:@modelcontextprotocol/conformance@0.2.0-alpha.12
NODE := .tools/node/bin/node

.PHONY: test-mcp
test-mcp: $(READY) $(MCP_PEERS)
	$(BIN)/pytest -q -m mcp_peers tests/tools/mcp

# Every client scenario of the conformance suite. `test-mcp` runs a few of them.
.PHONY: test-mcp-client test-mcp-public
test-mcp-client: $(READY) $(MCP_PEERS)
	$(BIN)/pytest -q -m "mcp_peers or mcp_long" tests/tools/mcp/test_conformance.py

# Five public servers. They are installed where `npx` and `uvx` find them, and then run offline.
MCP_PUBLIC := .tools/mcp-public
UV_TOOL := UV_TOOL_DIR=$(MCP_PUBLIC)/uv UV_TOOL_BIN_DIR=$(MCP_PUBLIC)/bin $(UV) tool install --quiet
test-mcp-public: $(READY) $(MCP_PUBLIC)/.ready
	$(BIN)/pytest -q -m mcp_long tests/tools/mcp/test_public_servers.py

$(MCP_PUBLIC)/.ready: Makefile | $(NODE) $(UV)
	PATH="$(abspath $(dir $(NODE))):$$PATH" npm install --silent --no-audit --no-fund --ignore-scripts \
		--prefix $(@D) $(patsubst %,@modelcontextprotocol/server-%@2026.8.31,everything filesystem memory)
	ln -sf $(abspath $(NODE)) $(@D)/node
	$(UV_TOOL) mcp-server-git==2026.10.19
	$(UV_TOOL) mcp-server-sqlite==2025.4.25 --with 'mcp<2' # It does not start on the SDK's version 2.
	@touch $@

$(NODE):
	@command -v micromamba >/dev/null || { echo "Install micromamba so that make can fetch Node 22, or pass NODE=/path/to/node." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/node --override-channels -c conda-forge nodejs=22

$(MCP_PEERS): Makefile | $(NODE)
	PATH="$(abspath $(dir $(NODE))):$$PATH" npm install --silent --no-audit --no-fund --ignore-scripts \
		--prefix .tools/mcp $(MCP_PACKAGES)
	ln -sf $(abspath $(NODE)) .tools/mcp/node
	@touch $@

# The official clients of useChat, AG-UI and ACP, and the React example in the Chromium on PATH.
FRONT_ENDS := .tools/front-ends/.ready
REACT_PAGE := examples/react-chat/dist/app.js
NPM = PATH="$(abspath $(dir $(NODE))):$$PATH" npm
NPM_INSTALL = $(NPM) install --silent --no-audit --no-fund --ignore-scripts --no-package-lock

.PHONY: test-front-ends react-chat
test-front-ends: $(READY) $(FRONT_ENDS) $(REACT_PAGE)
	$(BIN)/pytest -q -n 2 -m front_ends tests/server/pages

react-chat: $(READY) $(REACT_PAGE)
	@$(BIN)/python examples/react-chat/server.py

$(FRONT_ENDS): $(wildcard tests/server/pages/js/*) | $(NODE)
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && $(NPM_INSTALL)
	ln -sf $(realpath $(NODE)) $(@D)/node
	@touch $@

$(REACT_PAGE): examples/react-chat/app.jsx examples/react-chat/package.json | $(NODE)
	cd examples/react-chat && $(NPM_INSTALL) && $(NPM) run --silent build

# Real PostgreSQL and Temporal servers, which the tests start. Those on PATH are used first.
TEMPORAL := $(or $(shell command -v temporal),.tools/temporal/bin/temporal)

.PHONY: test-postgres test-cluster bench-cluster
test-postgres: $(READY)
	$(BIN)/pytest -q -n 2 --postgres tests/journal tests/runtime tests/durability tests/server tests/upgrade

# Of the tests above, it runs those that are about what is stored, and who gets there first.
ON_POSTGRES := tests/journal tests/upgrade tests/durability $(patsubst %,tests/runtime/%,control log/test_checkpoints.py requests undo waiting) \
	$(patsubst %,tests/server/%.py,test_races protocols/test_history protocols/test_native)
test-cluster: $(READY) $(TEMPORAL)
	$(BIN)/pytest -q -n 3 --postgres $(ON_POSTGRES)
	$(BIN)/pytest -q -n 3 -m cluster tests/cluster

bench-cluster: $(READY) $(TEMPORAL)
	@$(BIN)/python -m benchmarks.cluster

.tools/temporal/bin/temporal:
	@command -v micromamba >/dev/null || { echo "Put Temporal's command on PATH, or install micromamba so that make can fetch it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/temporal --override-channels -c conda-forge temporalio-cli

# All that the test targets download. CI fetches it while the linters run.
.PHONY: fetch
fetch: $(TEMPORAL) $(NEWEST) $(MCP_PEERS) $(FRONT_ENDS) $(REACT_PAGE) $(LLAMA) $(WEIGHTS)

.PHONY: soak fuzz
soak: $(READY)
	$(BIN)/python -m tests.soak --turns 10000

# atheris has wheels for few platforms, so it is fetched only here.
fuzz: $(READY)
	$(UV) run --quiet --no-sync --with 'atheris>=3,<4' python -m tests.fuzz
