import pytest

from aitune_triton.runtime.worker.cache_budget import (
    BUDGET_VARIABLE,
    PREFIX_CACHE_VARIABLE,
    CacheBudget,
    cache_budget,
    usable_memory,
)


def test_a_containers_limit_counts_where_it_has_one(tmp_path):
    of_machine = usable_memory(tmp_path)
    for limit, expected in (("max\n", of_machine), ("4096\n", 4096)):
        (tmp_path / "memory.max").write_text(limit)
        assert usable_memory(tmp_path) == expected


def test_instances_share_a_quarter_of_the_memory_unless_the_environment_says_otherwise():
    budget = cache_budget("cpu", 2, {})
    assert budget.requests + budget.prefixes == usable_memory() // 8
    assert cache_budget("cpu", 2, {BUDGET_VARIABLE: "8"}) == CacheBudget(6 << 20, 2 << 20)
    assert cache_budget("cpu", 2, {BUDGET_VARIABLE: "8", PREFIX_CACHE_VARIABLE: "0"}) == CacheBudget(8 << 20, 0)


@pytest.mark.parametrize("variable", [BUDGET_VARIABLE, PREFIX_CACHE_VARIABLE])
def test_a_bad_setting_is_named(variable):
    with pytest.raises(ValueError, match=variable):
        cache_budget("cpu", 1, {variable: "off"})
