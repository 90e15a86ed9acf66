# Measurements, and the checks that are too slow or too large for `make test`.

OTHER_TORCH ?= 2.9.1 2.16.0
STACKS := $(VENV)/.stacks
LIBRARIES := $(VENV)/libraries

.PHONY: bench bench-deep bench-memory bench-pretrained bench-short-paths test-libraries test-operators test-stacks
.PHONY: bench-views test-device test-torch-versions

# For a GPU: make bench BENCH_FLAGS="--device cuda"
bench: $(INSTALLED)
	$(RUN) python -m benchmarks.speed $(BENCH_FLAGS)

bench-deep: $(INSTALLED)
	$(RUN) python -m benchmarks.deep

bench-short-paths: $(INSTALLED)
	$(RUN) python -m benchmarks.short_paths

bench-memory: $(INSTALLED)
	$(RUN) python -m benchmarks.memory

bench-views: setup browser
	$(RUN) npm run bench

bench-pretrained: $(STACKS)
	$(RUN) python -m benchmarks.speed distilgpt2 $(BENCH_FLAGS)

# Every case, where `make test` runs a part of them.
test-device: $(INSTALLED)
	$(RUN) GRADVIZ_SAMPLES=all pytest tests/capture/test_simulated_device.py

test-operators: $(INSTALLED)
	$(RUN) GRADVIZ_SAMPLES=all pytest tests/capture/test_operator_database.py

test-stacks: $(STACKS)
	$(RUN) pytest -m "slow or not slow" tests/stacks

# The libraries take 7 GB, in an environment of their own.
test-libraries: $(LIBRARIES)/.installed
	OMP_NUM_THREADS=1 $(LIBRARIES)/bin/python -m pytest tests/libraries/test_drivers.py

$(LIBRARIES)/.installed: tests/libraries/requirements.txt | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< graphviz ipython msgspec pytest wcwidth
	touch $@

test-torch-versions: $(OTHER_TORCH:%=test-torch-%)

test-torch-%: $(VENV)/torch-%/.installed
	$(VENV)/torch-$*/bin/python -m pytest tests/capture tests/stacks

.PRECIOUS: $(VENV)/torch-%/.installed
$(VENV)/torch-%/.installed: | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==$* executing expecttest hypothesis ipython msgspec numpy pytest wcwidth
	touch $@

$(STACKS): $(INSTALLED)
	$(RUN) python -m pip install --quiet "$(TORCH)" accelerate lightning transformers
	touch $@
