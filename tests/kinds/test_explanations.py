"""What findings say beyond their kind and line."""

import pytest

from tests.kinds.loops import START, UPDATE, text, train
from tests.kinds.programs import case, run


def test_both_versions_and_both_lines_are_on_the_timeline(tmp_path):
    (timeline,) = run(case("detector_input_optimisation").code, tmp_path).alarms[0].timelines
    events = [(each.action, each.version, each.through, each.conflict) for each in timeline.events]
    assert timeline.name == "decoded"
    assert events == [
        ("created", 0, None, False),
        ("saved", 0, None, False),
        ("written", 1, "boxes", True),
        ("needed", 0, None, True),
    ]


def test_the_graph_shows_the_carrier_and_how_far_backward_got(tmp_path):
    graph = run(case("next_word_lstm").code, tmp_path).alarms[0].graph
    (edge,) = [edge for edge in graph.edges if edge.carrier]
    source, target = graph.nodes[edge.source], graph.nodes[edge.target]
    assert (edge.carrier, source.step, target.step) == ("carry", 0, 1)
    assert (source.progress, target.progress) == ("failed", "ran")


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("speech_ctc_padded", "affected in sample 1"),
        ("speech_ctc_loud", "`log_probs` goes down to -4"),
        ("spring_fit_step_too_large", "training was diverging"),
        ("exposure_srgb_curve", "unused branch of `where`"),
        ("session_recommender_attention", "fully masked row"),
        ("half_energy_head", "overflow in float16"),
        ("next_word_lstm", "`retain_graph=True` on line"),
        ("triplet_face_embedder", "`requires_grad=True` after the cut only hides the error"),
        ("curve_gan_plain_sgd", "a write through `.data` hides"),
        ("recurrent_replay_agent", "bytes of tensors"),
    ],
)
def test_the_reason_is_given(name, phrase, tmp_path):
    assert phrase in text(run(case(name).code, tmp_path).alarms[0])


@pytest.mark.parametrize(
    ("attempt", "phrase"),
    [
        ("state.detach()", "returns a new tensor, which is dropped"),
        ("shown = out.detach()", "cuts another path"),
    ],
)
def test_a_detach_that_does_not_help_is_explained(attempt, phrase, tmp_path):
    body = f"out = model(x)\nstate = torch.tanh(out + (state if step else 0))\n{attempt}\nloss = state.sum()"
    assert phrase in text(run(train(body + UPDATE), tmp_path).alarms[0])


def test_a_custom_function_that_saves_what_is_overwritten(tmp_path):
    code = START + (
        "class Square(torch.autograd.Function):\n"
        "    @staticmethod\n"
        "    def forward(ctx, x):\n"
        "        ctx.save_for_backward(x)\n"
        "        return x * x\n"
        "    @staticmethod\n"
        "    def backward(ctx, grad):\n"
        "        return 2 * ctx.saved_tensors[0] * grad\n"
        "scores = model(torch.ones(4))\n"
        "squares = Square.apply(scores)\n"
        "scores += 1\n"
        "squares.sum().backward()\n"
    )
    (finding,) = run(code, tmp_path).alarms
    saved = next(place for place in finding.related if place.role == "saved")
    assert (finding.culprit.source, saved.source) == ("scores += 1", "squares = Square.apply(scores)")


def test_the_optimizer_is_found_in_the_function_that_made_it(tmp_path):
    code = START + (
        "def unrelated():\n"
        "    optimizer = torch.optim.SGD(model.parameters(), lr=1)\n"
        "def build():\n"
        "    return torch.optim.SGD(model[2].parameters(), lr=0.1)\n"
        "optimizer = build()\n"
    )
    (finding,) = run(code + train("loss = model(x).sum()" + UPDATE).removeprefix(START), tmp_path).alarms
    assert finding.culprit.function == "build"
