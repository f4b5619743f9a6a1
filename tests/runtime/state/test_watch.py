import random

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
