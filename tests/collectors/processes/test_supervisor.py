"""What the fork server does before its first fork."""

import os

from rollspec.collectors.processes.supervisor import _mig_slice_hidden


def test_a_mig_slice_is_hidden_from_the_servers_imports_and_from_nothing_else(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    before = dict(os.environ)
    with _mig_slice_hidden():
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
    assert dict(os.environ) == before
