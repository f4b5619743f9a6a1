from dataclasses import replace

import pytest

from aitune_triton.errors import BadInputError
from aitune_triton.records.releases import NEWEST_RELEASE, find_release


def test_a_release_between_two_rows_has_the_limits_of_the_earlier():
    release = find_release("24.11")
    assert (release.name, release.onnxruntime, release.ir_version, release.opset) == ("24.11", "1.19.2", 10, 21)


@pytest.mark.parametrize("name", ["24.09", "99.01", "25.13", "latest", ""])
def test_an_unknown_release_is_refused(name):
    with pytest.raises(BadInputError, match=r"YY\.MM from 24\.10"):
        find_release(name)


def test_a_newer_release_has_the_limits_of_the_newest():
    assert replace(find_release("27.03"), name=NEWEST_RELEASE) == find_release(NEWEST_RELEASE)
