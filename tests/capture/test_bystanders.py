"""Objects that merely lie among the program's variables are neither run nor kept."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradviz
from tests.capture.programs import blamed


def refuse(*_):
    raise LookupError("not configured yet")


def hostile(base, *names):
    return type(
        "Hostile",
        (base,),
        {name: property(refuse) if name in ("__dict__", "__class__") else refuse for name in names},
    )


def half_built():
    return nn.Linear.__new__(nn.Linear)


BYSTANDERS = {
    "frozen script": lambda: torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval())),
    "module with its own methods": hostile(nn.Module, "named_parameters", "named_modules", "named_buffers"),
    "module that was never built": half_built,
    "proxy": hostile(object, "__dict__", "__getattr__"),
    "lazy class": hostile(object, "__class__"),
    "list": lambda: hostile(list, "__iter__", "__len__", "__getitem__")([torch.ones(1)]),
    "dict": lambda: hostile(dict, "__iter__", "__len__", "items", "values", "keys")(a=torch.ones(1)),
    "key": lambda: {hostile(object, "__repr__", "__str__")(): torch.ones(1, requires_grad=True)},
    "optimizer that was never built": lambda: torch.optim.SGD.__new__(torch.optim.SGD),
    "dead proxy": lambda: weakref.proxy(nn.Linear(1, 1)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", BYSTANDERS)
def test_tracing_goes_on(name):
    if "script" in name and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")

    def program(bystander):
        weight = torch.ones(2, requires_grad=True)
        for shift in (1, 1, 1, 1, 1, 1, -2):
            (weight + shift).log().sum().backward()  # culprit
            weight.grad = None

    made = [BYSTANDERS[name]()]
    blamed(lambda: program(made[0]), "nonfinite")


@pytest.mark.parametrize("is_compiled_once", [False, True])
def test_namespaces_given_to_eval_are_freed(is_compiled_once):
    formula = "(out - batch).pow(2).mean()"
    formula = compile(formula, "<formula>", "eval") if is_compiled_once else formula
    layer, batches = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with gradviz.trace() as trace:
        for _ in range(40):
            batch = torch.randn(8, 4)
            batches.append(weakref.ref(batch))
            optimizer.zero_grad()
            eval(formula, {"out": layer(batch), "batch": batch}).backward()
            optimizer.step()
        gc.collect()
        assert sum(each() is not None for each in batches) == 1
    assert trace.findings == []


def test_a_variable_names_a_model_before_an_earlier_objects_private_attribute():
    def program():
        accelerator = SimpleNamespace(_models=[])
        model, accelerator._head = nn.Linear(2, 2), nn.Linear(2, 1)
        accelerator._models.append(model)
        optimizer = torch.optim.SGD([*model.parameters(), *accelerator._head.parameters()], lr=0.1)
        (accelerator._head(model(torch.ones(2))) * 0).sqrt().backward()  # culprit
        optimizer.step()

    assert {"model.weight", "accelerator._head.weight"} <= {*blamed(program, "nonfinite")["names"]}
