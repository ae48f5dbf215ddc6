VENV ?= .venv
BIN := $(VENV)/bin
QT ?= pyqt6
READY := $(VENV)/.ready-$(QT)
export QT_API := $(QT)

# uv provides the interpreter named in .python-version, whatever python3 is.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(VENV) --only-binary :all: --no-binary napari-mrclust

.PHONY: demo test lint docs screenshots benchmark

# Cluster the phantom and open the viewer; with no display, write files instead.
demo: $(READY)
	@if [ -n "$$DISPLAY$$WAYLAND_DISPLAY" ]; then .ci/qt-libraries; fi
	$(BIN)/mrclust demo

test: $(READY)
	$(INSTALL) --group test
	.ci/qt-libraries
	.ci/with-display $(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(INSTALL) --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/qt-libraries
	$(BIN)/npe2 validate --imports napari-mrclust

docs: $(READY)
	$(INSTALL) --group docs
	$(BIN)/python docs/scripts/reference.py --check
	$(BIN)/zensical build --clean --strict

screenshots: $(READY)
	.ci/qt-libraries
	.ci/with-display $(BIN)/python docs/scripts/screenshots.py $(DATA)

benchmark: $(READY)
	$(INSTALL) --group test --group benchmark
	.ci/qt-libraries
	.ci/with-display $(BIN)/python benchmarks/everything.py $(DATA) $(ARGS)

$(READY): pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[dicom,distributed,formats,zarr]" "napari[$(QT)]"
	touch $@

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)

# Run outside the clone, where pyenv would demand the version in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
