import os
import shutil
import tempfile

import pytest

# Set before the libraries are imported, and inherited by every subprocess.
_modules = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _modules.name
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import tiny  # noqa: E402
import torch  # noqa: E402
from helpers import write_jsonl  # noqa: E402
from stand_in_hub import serving  # noqa: E402

import ffn_surgery  # noqa: E402
from ffn_surgery.tasks.task import TokenTask  # noqa: E402

# Tiny matrices gain nothing from threads.
torch.set_num_threads(1)
# Writing the samples would be a fifth of a tiny conversion.
TokenTask.sample_tokens = 4


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    rows = [{"text": text} for text in tiny.sentences(1500)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    model = tiny.model("gpt2")
    model.generation_config.update(do_sample=True, temperature=0.7)
    return tiny.save(model, tmp_path_factory.mktemp("models") / "original")


@pytest.fixture(scope="session")
def converted(original, data):
    out = original.with_name("converted")
    ffn_surgery.convert(original, out, data=data, **tiny.QUICK)
    return out


@pytest.fixture(scope="session")
def converted_vit(tmp_path_factory):
    # Not at the top: a GPU machine may lack the audio libraries that it needs.
    import kinds

    folder = tmp_path_factory.mktemp("vit")
    source, options = kinds.checkpoint("photos", folder)
    ffn_surgery.convert(source, folder / "out", **options, **tiny.BRIEF)
    return folder / "out"


@pytest.fixture
def hub(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def original_copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "original copy")


@pytest.fixture
def converted_copy(converted, tmp_path):
    """A converted model that has left its work folder behind, as a published one has."""
    return shutil.copytree(converted, tmp_path / "converted copy")
