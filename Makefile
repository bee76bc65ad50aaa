PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST = CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --quiet --numprocesses 3 --dist worksteal
SLOW = contract cron_and_sbatch docs edits faults flags kernels models nodes partners python ranks reading_guesses \
	releases sample_files standin unattended warm_starts

.PHONY: demo test quick gpu faults slurm peers network

demo: .venv/demo.installed
	$(BIN)/python train_autoencoder.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)

# For use while working. It omits the slowest suites.
quick: .venv/test.installed
	$(BIN)/ruff check .
	$(PYTEST) $(SLOW:%=--ignore tests/test_%.py) -k "not 5000_rows"

# For a machine with a GPU. DATA may name the folder of public data.
gpu: .venv/test.installed
	$(BIN)/python -m benchmarks.gpu $(DATA)

# The long form of the campaign of kills.
faults: .venv/test.installed
	FLAT_TRAINERS_KILLS=30 $(BIN)/python -m pytest --quiet --capture=no tests/test_faults.py

# Starts a SLURM of its own, in a private network. Needs root, and Debian's slurmctld slurmd slurm-client munge iproute2.
slurm: .venv/test.installed
	FLAT_TRAINERS_SLURM=1 unshare --net --uts $(BIN)/python -m pytest --quiet tests/test_slurm.py

# The libraries that the quality benchmarks compare with.
peers: .venv/test.installed
	$(INSTALL) --editable ".[peers]"

# Trains the GP network that the package includes, and replaces it.
network: .venv/demo.installed
	$(BIN)/python train_gp.py --preset tuned --output_dir runs/network
	cp runs/network/best.pt common/regression/network.pt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.installed: requirements.txt constraints.txt | $(BIN)/pip
	$(INSTALL) --requirement requirements.txt
	touch $@

.venv/test.installed: .venv/demo.installed pyproject.toml
	$(INSTALL) --editable ".[test]"
	touch $@
