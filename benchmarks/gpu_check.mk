# For a GPU machine without network. docs/how-to/gpu-check.md describes both.
.PHONY: gpu-check gpu-check-tiny

# PACK holds options, such as PACK="--python 3.13 --cuda 12".
gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check.pack $(PACK)

# Every stage, with tiny shapes and the packages of .venv.
gpu-check-tiny: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check --tiny --packs /dev/null
