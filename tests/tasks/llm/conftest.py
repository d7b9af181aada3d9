import pytest
import torch

from support.tiny_llama import save_tiny_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    torch.set_num_threads(1)
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))
