import logging
import re

from aitune_triton.cli.progress import timed_progress
from tests.support.clients import wait_until


def test_each_line_has_the_time_and_a_silence_is_broken(capsys, caplog):
    caplog.set_level(logging.INFO, "aitune_triton")
    logger, said = logging.getLogger("aitune_triton.stage"), []

    def has_repeated_the_step():
        said.append(capsys.readouterr().err)
        return "Still at it: Exporting encoder" in "".join(said)

    with timed_progress(max_silence=0.05):
        logger.info("Exporting encoder")
        logger.info("  It agrees with PyTorch")
        logger.warning("Move the model")
        wait_until(has_repeated_the_step, 10)
    lines = "".join(said).splitlines()
    assert all(re.match(r"\[ \d:\d\d\] ", line) for line in lines)
    assert any(line.endswith("Warning: Move the model") for line in lines)
