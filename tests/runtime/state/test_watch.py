import random

import pytest

from aitune_triton.runtime.state.cells import TableCell
from aitune_triton.runtime.state.watch import Watch


def test_exactly_the_changed_cells_are_found_in_order_however_often_some_change():
    tables, draw = [{"value": 0} for _ in range(100)], random.Random(0)
    cells = [TableCell(str(index), table) for index, table in enumerate(tables)]
    watch = Watch(cells)
    for _ in range(300):
        changed = {index for index in (70, 3) if draw.random() < 0.8} | set(draw.sample(range(100), draw.randrange(3)))
        for index, table in enumerate(tables):
            table["value"] = int(index in changed)
        assert watch.changed_cells() == [cells[index] for index in sorted(changed)]
    assert {cells[3], cells[70]} <= set(watch._volatile)


@pytest.mark.parametrize("moves_to", [1, float("0")], ids=["a change", "an equal value"])
def test_a_change_by_another_thread_while_gauges_are_read_anew_is_not_taken_for_usual(moves_to):
    moving, other = {"value": 0.0}, {"value": 0}

    class ChangedMeanwhile(TableCell):
        def add_gauges(self, gauges):
            other["value"] = int(moving["value"] is moves_to)
            super().add_gauges(gauges)

    watch = Watch([TableCell("moving", moving), late := ChangedMeanwhile("other", other)])
    moving["value"] = moves_to
    for _ in range(20):
        watch.changed_cells()
    assert late in watch.changed_cells()


class Settings:
    def __init__(self):
        self.first, self.second = 0, 0


def set_often(settings):
    """Python compiles a loop's write into quicker ones, which must count too."""
    for value in (*[0] * 1000, 1):
        yield
        settings.second = value


def refill(settings):
    vars(settings).clear()
    vars(settings).update({"first": 0, "second": 1})


@pytest.mark.parametrize(
    "change",
    [
        set_often,
        refill,
        lambda settings: delattr(settings, "second"),
        lambda settings: setattr(settings, "third", 0),
        lambda settings: vars(settings).update(first=vars(settings).pop("first")),
    ],
)
def test_each_kind_of_write_to_an_object_is_seen_and_so_is_its_undoing(change):
    settings = Settings()
    watch = Watch([cell := TableCell("settings", vars(settings))])
    for _ in change(settings) or ():
        assert not watch.changed_cells()
    assert watch.changed_cells() == [cell]
    cell.restore()
    assert not watch.changed_cells()
