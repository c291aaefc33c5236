"""The same code is the same under other kernels, and a real edit is still told."""

from dataclasses import replace

import msgspec
import pytest
import torch
from devices import CASES, IMAGES, attention, function, module, recurrent
from gpu_ops import flash_attention, with_gpu_ops
from helpers import DATA, Net, mlp, needs_shapes
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_graphviz import diff, load, record
from lightning_graphviz.compare.kernels import with_common_kernels

pytestmark = needs_shapes


def changes(old, new):
    """What is told, which must be something in both directions or in neither."""
    for graph in with_common_kernels(old, new):
        graph.lint()
    told = diff(old, new).changes
    assert bool(told) == bool(diff(new, old).changes)
    return "\n".join(map(str, told))


def in_math_kernel(case):
    with sdpa_kernel(SDPBackend.MATH):
        return case.graph("cpu")


def without_onednn(case):
    with torch.backends.mkldnn.flags(enabled=False):
        return case.graph("cpu")


def fused_dropout(h):
    return torch.native_dropout(h, 0.2, True)[0]


def test_a_fused_dropout_is_a_dropout():
    fused, plain = function(fused_dropout).graph("cpu"), CASES["dropout-functional"].graph("cpu")
    assert fused.fingerprint != plain.fingerprint
    assert changes(plain, fused) == ""


@pytest.mark.parametrize(
    "edited",
    [lambda h: h, lambda h: F.dropout(h), lambda h: F.dropout(F.dropout(h)) * (h > 0), lambda h: h * (h > 0)],
)
def test_a_dropout_or_a_mask_more_or_less_is_told_beside_a_fused_dropout(edited):
    assert changes(function(lambda h: fused_dropout(h) * (h > 0)).graph("cpu"), function(edited).graph("cpu"))


ATTENTION = ["attention", "attention-causal", "attention-scaled", "attention-mask", "attention-grouped"]


@pytest.mark.parametrize("name", [*ATTENTION, *(f"{name}-bf16" for name in ATTENTION), "encoder-no-dropout"])
def test_attention_is_the_same_in_the_math_kernel(name):
    fused, plain = CASES[name].graph("cpu"), in_math_kernel(CASES[name])
    assert fused.fingerprint != plain.fingerprint
    assert changes(fused, plain) == ""


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        (attention(), attention(dropout_p=0.1), "dropout"),
        (attention(), attention(scale=0.5), "scale"),
        (attention(scale=0.3), attention(scale=0.5), "scale"),
        (attention(is_causal=True), attention(), "causal"),
        (attention("float"), attention("learned"), ""),
    ],
)
def test_an_edit_to_attention_is_told_across_kernels(old, new, word):
    told = changes(old.graph("cpu"), in_math_kernel(new))
    assert told
    assert word in told


def test_attention_written_by_hand_is_not_the_fused_one():
    by_hand = function(lambda h: (h.sin() @ h.cos().mT / 4).softmax(-1) @ h.exp(), (2, 2, 5, 16))
    assert changes(attention().graph("cpu"), by_hand.graph("cpu"))


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
LSTMS = ["", "-all", "-first", "-deep", "-bidirectional", "-state", "-carried", "-no-bias", "-unbatched", "-frozen"]


@needs_onednn
@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("name", LSTMS)
def test_an_lstm_is_the_same_without_onednn(name, steps):
    case = CASES[f"lstm{name}"]
    case = replace(case, shape=(steps, *case.shape[1:]))
    fused, plain = case.graph("cpu"), without_onednn(case)
    assert fused.fingerprint != plain.fingerprint
    assert changes(fused, plain) == ""


def hooked():
    lstm = nn.LSTM(16, 16, 2)
    lstm.register_forward_hook(lambda _module, _inputs, result: (result[0].sin(), result[1]))
    return lstm


LSTM_EDITS = {
    "gru": recurrent(nn.GRU, num_layers=2),
    "layers": recurrent(nn.LSTM, num_layers=3),
    "dropout": recurrent(nn.LSTM, num_layers=2, dropout=0.2),
    "batch first": recurrent(nn.LSTM, num_layers=2, batch_first=True),
    "bidirectional": recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "no bias": recurrent(nn.LSTM, num_layers=2, bias=False),
    "hidden state": recurrent(nn.LSTM, lambda part, h: part(h)[1][0], num_layers=2),
    "cell state": recurrent(nn.LSTM, lambda part, h: part(h)[1][1], num_layers=2),
    "hook": replace(CASES["lstm"], part=hooked),
}


@needs_onednn
@pytest.mark.parametrize("edit", LSTM_EDITS)
def test_an_edit_to_an_lstm_is_told_across_kernels(edit):
    assert changes(recurrent(nn.LSTM, num_layers=2).graph("cpu"), without_onednn(LSTM_EDITS[edit]))


@needs_onednn
def test_terms_follow_their_ops():
    def loss(m, x):
        fit = m.head(m.rnn(x)[0]).square().mean()
        size = m.head[0].weight.abs().sum()
        return fit + 0.1 * size

    def graph():
        model = Net(loss, rnn=nn.LSTM(4, 4), head=mlp())
        with record(model) as recording:
            return recording.trace(model(torch.ones(3, 2, 4)))

    fused = graph()
    with torch.backends.mkldnn.flags(enabled=False):
        plain = graph()
    for common in with_common_kernels(fused, plain):
        assert [common.nodes[term.nodes[0]].name for term in common.terms] == ["MeanBackward0", "SumBackward0"]


@pytest.mark.parametrize(("old", "new"), [("lstm", "lstm-deep"), ("lstm", "gru"), ("attention", "linear")])
def test_graphs_whose_kernels_do_not_differ_are_left_as_they_are(old, new):
    graphs = CASES[old].graph("cpu"), CASES[new].graph("cpu")
    assert all(common is graph for common, graph in zip(with_common_kernels(*graphs), graphs))


RECURRENT = [
    f"{kind}{variant}"
    for kind in ("lstm", "gru", "rnn")
    for variant in ("", "-first", "-deep", "-bidirectional", "-state", "-carried", "-no-bias", "-one-step", "-frozen")
]
ON_A_GPU = [
    *RECURRENT,
    *("lstm-packed-data", "gru-packed-data", "lstm-packed-state", "gru-packed-state"),
    *("lstm-all", "lstm-projected", "lstm-cell", "rnn-relu", "gru-unbatched"),
    *("dropout", "batch-norm", "batch-norm-eval"),
    *("attention-dropout", "attention-causal-dropout", "attention-mask-dropout", "attention-learned-mask"),
    *("attention-queries", "attention-dropout-bf16", "multihead", "encoder", "encoder-bf16", "decoder"),
]


@pytest.mark.parametrize("name", ON_A_GPU)
def test_the_same_code_is_the_same_with_a_gpus_ops(name):
    on_cpu, on_gpu = CASES[name].graph("cpu"), with_gpu_ops(CASES[name])
    assert on_cpu.fingerprint != on_gpu.fingerprint
    assert changes(on_cpu, on_gpu) == ""


@pytest.mark.parametrize("options", [{}, {"width": 6}, {"width": 6, "dropout_p": 0.1}, {"scale": 0.3}])
def test_flash_attention_may_pad_and_spell_out_its_scale(options):
    case = replace(attention(**options), dtype=torch.bfloat16)
    assert changes(case.graph("cpu"), with_gpu_ops(case, flash_attention)) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((recurrent(nn.LSTM, num_layers=2), edited) for edited in LSTM_EDITS.values()),
        (CASES["rnn"], CASES["rnn-relu"]),
        (CASES["batch-norm"], module(nn.BatchNorm2d, 16, 1e-3, shape=IMAGES)),
        (CASES["batch-norm"], CASES["batch-norm-eval"]),
        (CASES["attention"], CASES["attention-dropout"]),
        (module(nn.Identity), CASES["dropout"]),
    ],
)
def test_an_edit_is_told_whichever_side_has_a_gpus_ops(old, new):
    assert changes(old.graph("cpu"), with_gpu_ops(new))
    assert changes(with_gpu_ops(old), new.graph("cpu"))


def renamed(graph, old_name, name, **fields):
    """For the ops that the meta device does not make. Their names and attributes are checked against torch's."""
    assert all(hasattr(getattr(torch._C._functions, name), f"_saved_{attr}") for attr, _ in fields["attrs"])
    assert old_name in [node.name for node in graph.nodes]
    nodes = (msgspec.structs.replace(n, name=name, **fields) if n.name == old_name else n for n in graph.nodes)
    return msgspec.structs.replace(graph, nodes=tuple(nodes))


@pytest.mark.skipif(not hasattr(torch, "_fused_rms_norm"), reason="this torch has no fused RMS norm")
@pytest.mark.parametrize("suffix", ["", "-eps", "-plain", "-frozen", "-first", "-bf16", "-first-bf16"])
def test_a_fused_rms_norm_is_an_rms_norm(suffix):
    case = CASES[f"rms-norm{suffix}"]
    sizes = case.part().normalized_shape

    def as_one_op():
        norm = case.part()
        norm.forward = lambda h: F.layer_norm(h, sizes, norm.weight)
        return norm

    graph = replace(case, part=as_one_op).graph("cpu")
    (inputs,) = (node.inputs[:2] for node in graph.nodes if node.name == "NativeLayerNormBackward0")
    attrs = (("normalized_shape", sizes),)
    fused = renamed(graph, "NativeLayerNormBackward0", "FusedRmsNormBackward0", attrs=attrs, inputs=inputs)
    assert changes(case.graph("cpu"), fused) == ""
    assert changes(graph, fused)


@pytest.mark.parametrize(
    "names",
    [
        ("GridSampler2DBackward0", "CudnnGridSamplerBackward0"),
        ("AffineGridGeneratorBackward0", "CudnnAffineGridGeneratorBackward0"),
    ],
)
def test_a_setting_that_cudnn_implies_is_compared(names):
    on_cpu = CASES["warp-cudnn"].graph("cpu")
    on_gpu = renamed(on_cpu, *names, attrs=())
    assert changes(on_cpu, on_gpu) == ""
    assert changes(CASES["warp"].graph("cpu"), on_gpu)


def test_cudnns_ctc_loss_has_the_first_blank():
    on_cpu = CASES["ctc"].graph("cpu")
    on_gpu = renamed(on_cpu, "CtcLossBackward0", "CudnnCtcLossBackward0", attrs=(("zero_infinity", False),))
    assert changes(on_cpu, on_gpu) == ""


@pytest.mark.parametrize("path", sorted(DATA.glob("devices/*.cuda.json")), ids=lambda p: p.name)
def test_records_of_a_real_gpu_are_the_same_as_its_cpus(path):
    on_cpu, on_gpu = load(path.with_name(path.name.replace(".cuda", ".cpu"))).graph(), load(path).graph()
    assert changes(on_cpu, on_gpu) == ""
