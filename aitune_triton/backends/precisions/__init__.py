"""The table of precisions. Each lower one has a file here that puts it into an ONNX graph."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...records.tolerance import Tolerance
from ..conversion import Conversion


@dataclass(frozen=True)
class Precision:
    """A value of `--precision`."""

    tolerance: Tolerance
    conversions: tuple[Conversion, ...] = ()
    """The ways to reach it from full precision."""
    is_default_on_gpu: bool = False


FULL_PRECISION, TF32 = "fp32", "tf32"


def _static_int8(share_in_float: float, *larger_shares: float) -> Conversion:
    """Describes calibrated int8 with a share of the layers in floats. Each larger share is the next to try."""
    name = f"int8 with {share_in_float:.0%} in fp32" if share_in_float else "int8"
    gentler = _static_int8(*larger_shares) if larger_shares else None
    function = f"{__name__}.int8:convert_statically"
    return Conversion(name, "int8", function, share_in_float=share_in_float, gentler=gentler)


def _weights_only(bits: int, first_release: str) -> Conversion:
    """Describes the quantisation of weights alone."""
    function, suits = (f"{__name__}.weights_only:{name}" for name in (f"convert_to_{bits}_bits", "is_mostly_products"))
    whole = Conversion(
        f"int{bits} weights", f"int{bits}", function, suits, only_for="onnxruntime", first_release=first_release
    )
    # A language model's last layer loses most, as its input holds a few huge values among small ones.
    return replace(whole, gentler=replace(whole, name=f"{whole.name} with the last layer in fp32", last_in_float=True))


# From the most exact to the roughest. The rounding of a low precision grows with the whole tensor's magnitude.
PRECISIONS = {
    FULL_PRECISION: Precision(Tolerance(1e-3, 1e-4)),
    # It multiplies with the ten bits of fp16.
    TF32: Precision(
        Tolerance(1e-2, 1e-2, scaled=True), (Conversion(TF32, TF32, f"{__name__}.tf32:convert", only_for="tensorrt"),)
    ),
    "fp16": Precision(
        Tolerance(1e-2, 1e-2, scaled=True),
        (Conversion("fp16", "fp16", f"{__name__}.fp16:convert"),),
        is_default_on_gpu=True,
    ),
    "bf16": Precision(Tolerance(3e-2, 3e-2, scaled=True), (Conversion("bf16", "bf16", f"{__name__}.bf16:convert"),)),
    "int8": Precision(
        Tolerance(5e-2, 5e-2, scaled=True),
        (
            _weights_only(8, "25.08"),
            _static_int8(0, 0.1, 0.25, 0.5),
            # It takes its scale from the whole batch.
            Conversion("int8 dynamic", "int8", f"{__name__}.int8:convert_dynamically", mixes_rows=True, cpu_only=True),
        ),
    ),
    "int4": Precision(Tolerance(5e-2, 5e-2, scaled=True), (_weights_only(4, "24.10"),)),
}


def roughness(precision: str) -> int:
    """Ranks a precision: the higher, the less exact."""
    return list(PRECISIONS).index(precision)


def tolerance_for(precisions: Iterable[str], rtol: float | None = None, atol: float | None = None) -> Tolerance:
    """Returns the tolerance of the least exact of these precisions, with the user's own values in its place."""
    default = PRECISIONS[max(precisions, key=roughness, default=FULL_PRECISION)].tolerance
    rtol = default.rtol if rtol is None else rtol
    return Tolerance(rtol, default.atol, default.scaled) if atol is None else Tolerance(rtol, atol)
