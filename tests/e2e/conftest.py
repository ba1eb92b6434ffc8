import os

# transformers' bf16 error is the tests' bound, and its largest value moves by a tenth with the
# kernels that PyTorch picks. These run on any processor, so every machine has the same bound.
os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")

import pytest
from transformers.utils.logging import disable_progress_bar

from support.agents import SCRIPTS
from support.models import REAL_MODELS, download, write_random_model
from support.probe import write_model
from support.random_schemas import write_grammar_model
from support.scripted import write_scripted_model

disable_progress_bar()


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_model" in item.fixturenames:
            item.add_marker(pytest.mark.heavy)
        if item.path.name.startswith("long_"):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _state_of_its_own(monkeypatch, tmp_path_factory):
    """Pages that another test stored would be hits, with the rounding of that test's kernels."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="session")
def probe_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    write_model(folder)
    return folder


@pytest.fixture(scope="session", params=REAL_MODELS)
def real_model(request):
    return download(request.param)


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture(scope="session")
def grammar_model(tmp_path_factory):
    return write_grammar_model(tmp_path_factory.mktemp("grammar"))
