# Each target sets up its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each process of the tests would otherwise compile this package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Unlike pip, this compiles on every core. It fails on the few files that libraries ship for newer Pythons.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
PATCH_TESTS := tests/capture/test_private_names.py tests/capture/test_features.py tests/capture/test_taps.py \
	tests/integrations/test_promises.py tests/stats/test_promises.py
CORE_TESTS := tests/summary/test_kernels.py tests/layout/test_discovery.py tests/metrics tests/history \
	tests/batches/test_analysis.py tests/experiment/test_parts.py \
	$(addprefix tests/integrations/test_,sources.py trainer_settings.py findings.py batch_monitor.py) \
	tests/engine/test_optimizers.py tests/summary/test_triton_compiled.py $(PATCH_TESTS)
DEEPSPEED_TESTS := $(wildcard tests/*/test_deepspeed*.py)
PACKAGES := import sysconfig; packages = sysconfig.get_path("purelib")
BORROW := $(PACKAGES); print(f"import site; site.addsitedir({packages!r})")
LIBRARIES := scvi-tools neuralforecast darts pytorch-forecasting chemprop torch_geometric \
	bitsandbytes torchao compressed-tensors peft transformers accelerate trl sentence-transformers diffusers \
	stable-baselines3 keras

.PHONY: demo test test-slow test-exhaustive test-device test-gpu test-deepspeed test-libraries test-oldest lint
.PHONY: test-newest test-old-triton docs

demo: $(VENV)/.base
	$(BIN)/lit-layerstats demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'slow and not exhaustive'

test-exhaustive: $(VENV)/.dev $(VENV)-libraries/.installed
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'exhaustive and not libraries'
	$(VENV)-libraries/bin/pytest -q -n 2 -m 'exhaustive and libraries' tests/libraries
	STANDIN=cuda $(BIN)/pytest -q -m exhaustive tests/device
	STANDIN=mps $(BIN)/pytest -q -m exhaustive tests/device

# A process can have only one kind of stand-in device, so each kind gets its own.
test-device: $(VENV)/.dev
	$(MAKE) -j 2 --output-sync test-device-cuda test-device-mps test-device-triton

test-device-triton: $(VENV)/.dev
	STANDIN=cuda TRITON_INTERPRET=1 $(BIN)/pytest -q tests/device/test_pretrained.py

test-device-%: $(VENV)/.dev
	STANDIN=$* $(BIN)/pytest -q tests/device

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs -m gpu tests/gpu tests/summary

test-deepspeed: $(VENV)/.deepspeed
	PATH="$(abspath $(BIN)):$$PATH" DS_ACCELERATOR=cpu $(BIN)/pytest -q -m deepspeed $(DEEPSPEED_TESTS)

test-libraries: $(VENV)-libraries/.installed
	$(<D)/bin/pytest -q -n 2 --dist loadfile -m 'libraries and not exhaustive' tests/libraries

# Compiling all that these libraries bring would take minutes, so the tests compile and keep what they import.
$(VENV)-libraries/.installed: pyproject.toml constraints-libraries.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints-libraries.txt torch==2.13.0 \
		--editable '.[cpu]' pytest pytest-timeout pytest-xdist $(LIBRARIES)
	touch $@

test-newest: $(VENV)-newest/.installed
	$(<D)/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(<D)/bin/python -m pytest -q -n 2 --dist loadgroup $(PATCH_TESTS)

test-old-triton: $(VENV)-old-triton/.installed
	$(<D)/bin/python -m pytest -q -n 2 -m 'not exhaustive' tests/summary/test_triton_compiled.py

$(VENV)-newest/.installed: OTHER_VERSION := --upgrade torch
$(VENV)-old-triton/.installed: OTHER_VERSION := triton==3.2.0
# These two hold one package in another version, with what it needs, and borrow all else from the main venv.
$(VENV)-newest/.installed $(VENV)-old-triton/.installed: $(VENV)/.dev
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c '$(BORROW)' > "$$($(@D)/bin/python -c '$(PACKAGES); print(packages)')/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-cache-dir $(OTHER_VERSION)
	touch $@

test-oldest: $(VENV)-oldest/bin/pytest
	$< -q -m 'not slow' $(CORE_TESTS)

$(VENV)-oldest/bin/pytest: constraints-oldest.txt
	$(PYTHON) -m venv $(VENV)-oldest
	$(@D)/pip install --quiet --constraint $< --editable '.[cpu]' hypothesis matplotlib pytest pytest-timeout pytest-xdist scipy \
		transformers

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.11 ci --error-on-warnings

# It starts afresh, since Sphinx doesn't check the links of a page that hasn't changed.
docs: $(VENV)/.dev
	rm -rf build/manual
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/manual
	@echo "The manual: build/manual/index.html"

$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0 --editable .
	$(COMPILE)
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	touch $@

$(VENV)/.deepspeed: $(VENV)/.dev
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) deepspeed ninja
	$(COMPILE)
	touch $@
