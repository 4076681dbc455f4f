MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: up test test-slow test-soak test-rdma test-clients lint

# Start a router, a prefill worker and a decode worker. FLAGS go to `pdserve up`.
up: $(VENV)/.serve
	@exec $(BIN)/pdserve up $(MODEL) --port $(PORT) $(FLAGS)

test: $(VENV)/.develop
	$(BIN)/python -m pytest $(FLAGS)

test-slow: $(VENV)/.develop
	$(BIN)/python -m pytest -m slow $(FLAGS)

# Minutes of load with workers killed, frozen and drained.
test-soak: $(VENV)/.develop
	$(BIN)/python -m pytest -m soak $(FLAGS)

# Third-party clients against a real cluster. The first run installs them into .venv-clients.
test-clients: $(VENV)/.develop
	$(BIN)/python -m pytest -m clients tests/clients $(FLAGS)

# Mooncake and NIXL over Soft-RoCE in a virtual machine; scripts/install-transports installs what it needs.
test-rdma: $(VENV)/.develop
	$(BIN)/python -m pytest -m rdma tests/rdma $(FLAGS)

lint: $(VENV)/.develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.serve: pyproject.toml
	scripts/install $(VENV) .
	@touch $@

# The tests start hundreds of processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile pdserve anew.
$(VENV)/.develop: pyproject.toml
	scripts/install $(VENV) '.[test,lint]'
	$(BIN)/python -m compileall -q pdserve
	@touch $@ $(VENV)/.serve
