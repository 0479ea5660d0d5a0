import gc
import os

import pytest

import samebits

# Before JAX is imported, so that meshes have devices.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SAMEBITS_BACKEND"] = os.environ.get("SAMEBITS_TEST_GPU", "cpu")
# Modules start on a card if PyTorch sees one, so it sees none unless the tensors are to be there.
if os.environ.setdefault("SAMEBITS_TEST_TENSORS", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    # Each full garbage collection would otherwise walk all that the imports have made.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _leave_no_settings():
    yield
    samebits.set_backend(None)
    samebits.debug.end_debug()


@pytest.fixture(scope="session")
def real_model():
    """A folder of the Hugging Face cache, with its symbolic links."""
    from hub import download

    return download("HuggingFaceTB/SmolLM2-135M-Instruct")
