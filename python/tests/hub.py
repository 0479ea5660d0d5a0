"""Downloads a model for a test."""

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]


def is_out_of_reach(error):
    if isinstance(error, HfHubHTTPError):
        # The hub answers 401 for a model that it lacks, unless there is a token.
        return error.response.status_code in (401, 403, 404, 502, 503, 504)
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | OfflineModeIsEnabled):
        return "CERTIFICATE" not in str(error)
    return error.__cause__ is not None and is_out_of_reach(error.__cause__)


def download(name):
    """Skips the test only if the hub cannot be reached or lacks the model."""
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=FILES)
    except Exception as error:
        if is_out_of_reach(error):
            pytest.skip(f"{name} cannot be downloaded, so no real model is checked: {error}")
        raise
