import pytest

from aitune_triton.tuning.ensemble_obstacles import _writes


@pytest.mark.parametrize(
    ("statement", "writes"),
    [
        *((text, True) for text in ("m.buffer[:] = v", "m.buffer[1:v] = v", "m.scale = v", "del m[v]", "m.b.copy_(v)")),
        *((text, False) for text in ("x = m.buffer[:v]", "x, y = v, m.scale; return x + y")),
    ],
)
def test_code_that_writes_is_told_from_code_that_reads(statement, writes):
    namespace = {}
    exec(f"def preprocess(m, v): {statement}", namespace)
    assert _writes(namespace["preprocess"].__code__) == writes
