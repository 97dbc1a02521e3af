import os

# Tests run side by side, and PyTorch slows a hundredfold when its threads outnumber the cores.
os.environ["OMP_NUM_THREADS"] = os.environ["LP_NUM_THREADS"] = "1"

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    return request.param
