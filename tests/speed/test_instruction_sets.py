"""The choice of int8 weights and of bf16 follows a cap on the instruction set, which CI uses to test AVX2."""

import platform

import pytest
import torch

from hf_vit_igpt.hardware import has_fast_bf16, int8_overflows


@pytest.mark.parametrize(
    ("cap", "has_vnni", "has_bf16"),
    [(None, True, True), ("AVX2", False, False), ("avx512_core_vnni", True, False), ("AVX512_CORE_AMX", True, True)],
)
def test_a_capped_cpu_is_treated_as_an_older_one(monkeypatch, cap, has_vnni, has_bf16):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    if cap is not None:
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert int8_overflows() != has_vnni
    assert has_fast_bf16(on_cpu=True) == has_bf16
