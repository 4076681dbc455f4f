MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: up test test-slow lint

# Start a router, a prefill worker and a decode worker. FLAGS go to `pdserve up`.
up: $(VENV)/.serve
	@exec $(BIN)/pdserve up $(MODEL) --port $(PORT) $(FLAGS)

test: $(VENV)/.develop
	$(BIN)/python -m pytest $(FLAGS)

test-slow: $(VENV)/.develop
	$(BIN)/python -m pytest -m slow $(FLAGS)

lint: $(VENV)/.develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.serve: pyproject.toml
	scripts/install $(VENV) .
	@touch $@

$(VENV)/.develop: pyproject.toml
	scripts/install $(VENV) '.[test,lint]'
	@touch $@ $(VENV)/.serve
