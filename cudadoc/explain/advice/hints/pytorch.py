"""What follows from how torch's own parts work: CTC's blank, a detector's background, autograd and DataParallel."""

from torch import nn

from ....program.objects import peek
from ....program.source.edits import after
from ....program.source.nodes import argument, called
from ..facts import Facts
from ..hypothesis import Hypothesis, Readings, remedy
from ..phrases import some


def use_of_zero(facts: Facts) -> tuple[str, str] | None:
    """Returns a cause and a sentence if class 0 is CTC's blank or a detector's background."""
    node = facts.call.invocation
    blank = node and facts.number(argument(node, 4 if called(node) == "ctc_loss" else None, "blank"))
    if facts.role == "ctc_target" and not (blank or peek.integer(facts.callee, "blank")):
        return "ctc_blank", "CTC needs an output for each symbol and one more for the blank, which is 0 here."
    if facts.role == "box_label":
        return "background_class", "This detector keeps class 0 for the background, and `num_classes` counts it."
    return None


def padded_ctc_targets(facts: Facts) -> Readings:
    text = f"CTC reads each target up to its length, and met the padding {some(facts.numbers)}. So the target lengths "
    yield Hypothesis("ctc_lengths", f"{text}probably count the padding. Pass the number of real symbols in each.")


def changed_before_backward(facts: Facts) -> Readings:
    if facts.origin.index_changed:
        place = f" ({site.where})" if (site := facts.origin.forward_site) else ""
        text = f"Backward reads the index again, and it has been overwritten since the forward call{place}. "
        yield Hypothesis("index_changed", f"{text}Give that call its own copy of it, with `.clone()`.", [], "shown")


def split_by_data_parallel(facts: Facts) -> Readings:
    """Recognises a DataParallel of several GPUs that the failing line calls, or lies within."""
    classes = {each.owner_class.name for each in facts.running if each.owner_class}
    for model in (each for each in facts.namespace.models if type(each.module) is nn.DataParallel):
        parts = {peek.class_name(layer.module) for layer in facts.namespace.layers if layer.model is model}
        is_running = parts & classes or (facts.library_code and facts.call.callee == model.path)
        if is_running and len(peek.attribute(model.module, "device_ids") or ()) > 1:
            text = (
                f"`{model.path}` is an `nn.DataParallel`, which cuts every input along its first dimension, one part "
                f"for each GPU. The indices still number the whole batch and reach {facts.largest:,}, while this part "
                f"has size {facts.bound:,}. Use one GPU, `DistributedDataParallel`, or for graphs "
                "`torch_geometric.nn.DataParallel` with a `DataListLoader`."
            )
            made = facts.bindings.definition(model.path)
            edits = [after(made, f"{model.path} = {model.path}.module")] if made else []
            yield Hypothesis("data_parallel", text, remedy(edits), "shown" if facts.role == "node" else "likely")
            return
