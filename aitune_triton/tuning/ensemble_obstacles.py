"""What rules an ensemble out before anything is traced."""

from ..records.capture import Survey
from ..runtime.specs import Kind


def why_no_ensemble(survey: Survey, has_preprocess: bool, is_required: bool) -> str | None:
    interface = survey.interface
    if interface.seeded:
        return "the code draws random numbers"
    if survey.kept_values:
        return f"a call changes {survey.kept_values[0]!r}, and the steps of an ensemble share no memory"
    if both := {field.name for field in interface.inputs} & {field.name for field in interface.outputs}:
        return f"{min(both)!r} names an input and an output, which an ensemble cannot tell apart"
    for field in interface.inputs:
        if not has_preprocess and field.kind not in (Kind.TENSOR, Kind.NUMBER):
            return f"input {field.name!r} is not a tensor, and there is no preprocess() to make it one"
        if not is_required and (field.optional or field.kind == Kind.NUMBER):
            kind = "optional" if field.optional else "a number"
            return f"input {field.name!r} is {kind}, and an ensemble could serve only the cases that were recorded"
    return None
