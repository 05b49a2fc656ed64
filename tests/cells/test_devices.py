"""Under `device: cpu`, whoever reaches for CUDA is named."""

import pytest
from helpers import FIXTURES, assert_passes, case


def line_of(text):
    lines = (FIXTURES / "misbehave.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if text in line)


def test_the_probe_takes_code_down_its_branch_for_cuda(cell):
    assert_passes(cell("misbehave.py:prefers_cuda"))
    finding = cell("misbehave.py:prefers_cuda", cuda_probe=True).audit.finding
    assert finding.cause == "wrong_device"
    assert finding.message.endswith(f"misbehave.py, line {line_of('if torch.cuda.is_available()')}")


def test_an_attempt_fails_the_cell_even_if_its_error_is_caught(cell):
    record = cell("misbehave.py:tries_cuda_quietly")
    assert (record.status, record.audit.finding.cause) == ("failed", "wrong_device")
    assert record.error.endswith(f"line {line_of('get_rng_state')}")


@pytest.mark.parametrize("framework", ["nvflare", case("pfl", "pfl")])
def test_a_backend_that_keeps_to_the_cpu_passes_the_probe(cell, framework):
    assert_passes(cell(framework, cuda_probe=True, strategy="fedavgm", trainer="framework"))
