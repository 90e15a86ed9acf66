from gradviz.kinds.autograd_error import AutogradError
from gradviz.model.facts import FailedCall
from tests.kinds.facts import Script, blamed, hear

EXAMPLES = ["unreduced_loss"]
ADVICE_ONLY = {"unreduced_loss": "no rule knows its cause"}


def failure(error):
    script = Script("y = w * 2\ny.numpy()")
    doubled = script.call("mul", "w * 2", script.parameter("w"))
    return FailedCall(call=script.call("numpy", "y.numpy()", doubled, grad=False), error=error)


def test_an_error_about_autograd_is_reported_with_its_text():
    error = "RuntimeError: Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()"
    (finding,) = hear(AutogradError, [failure(error)])
    assert (blamed(finding), finding.names, finding.unexplained_error) == ("y.numpy()", ("y",), error)
    assert finding.help[0].startswith("detach it")


def test_other_errors_are_left_alone():
    assert hear(AutogradError, [failure("TypeError: unsupported type")]) == []
