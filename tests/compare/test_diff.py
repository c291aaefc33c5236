import random

import programs
import pytest
import torch
from helpers import (
    Block,
    Lit,
    Net,
    Stack,
    adam,
    captured,
    data,
    drawn,
    edited,
    gan,
    mlp,
    needs_shapes,
    recorded,
    svg_boxes,
    svg_text,
)
from hypothesis import example, given
from hypothesis import strategies as st
from models import gpt2, llama
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphError, diff, load, record, trace
from lightning_graphviz.compare.union import MergedGraph

X = torch.randn(2, 4)


def traced(model, *inputs):
    return trace(model(*inputs).sum(), model)


def messages(a, b):
    changes = diff(a, b)
    assert bool(changes) != changes.same
    return [change.message for change in changes.changes]


def decoder(frozen):
    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True).requires_grad_(not frozen)
    return Net(lambda m, x: m.layer(m.fc(x), m.fc(x).sin()), fc=nn.Linear(8, 8), layer=layer)


def between(a, b, x=X):
    return messages(recorded(a, x), recorded(b, x))


@pytest.mark.parametrize(
    ("build", "sample"),
    [
        (lambda: decoder(frozen=False), lambda n: torch.randn(n, 5, 8)),
        (lambda: decoder(frozen=True), lambda n: torch.randn(n, 5, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), lambda n: torch.randn(n, 4 + n, 8)),
        (
            lambda: nn.Sequential(
                nn.Conv2d(2, 4, 3),
                nn.GroupNorm(2, 4),
                nn.Upsample(scale_factor=2),
                nn.InstanceNorm2d(4),
                nn.ReLU(True),
                nn.Flatten(),
            ),
            lambda n: torch.randn(n, 2, 5, 5),
        ),
        (
            lambda: Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.GRU(3, 4, batch_first=True)),
            lambda n: torch.randn(n, 5, 3),
        ),
        (lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(3, 4, 2, batch_first=True)), lambda n: torch.randn(n, 5, 3)),
        (
            lambda: Net(
                lambda m, x: x @ m.w + m.at[:, : x.shape[1]],
                w=nn.Parameter(torch.ones(3, 3)),
                at=nn.Parameter(torch.ones(1, 7, 3)),
            ),
            lambda n: torch.randn(n, n, 3),
        ),
        (lambda: Net(lambda m, x: m.lm(x, labels=x).loss, lm=gpt2(2).net), lambda n: torch.randint(9, (n, 3 + n))),
        (lambda: Net(lambda m, x: m.lm(x, labels=x).loss, lm=llama(2).net), lambda n: torch.randint(9, (n, 3 + n))),
    ],
)
def test_another_seed_or_batch_size_is_the_same(build, sample):
    first, *others = (recorded(build(), sample(size)) for size in (3, 1, 7))
    for other in others:
        assert messages(first, other) == []
        assert other.fingerprint == first.fingerprint


@needs_shapes
def test_shapes_and_accumulation_are_not_counted():
    a, b = captured(Lit()), captured(Lit(), loader=data(4), accumulate_grad_batches=2)
    changes = diff(a, b)
    assert (changes.same, changes.ops_added, changes.ops_removed, a.fingerprint) == (True, 0, 0, b.fingerprint)
    assert changes.notes == ("activation shapes differ in 3 places, such as (8, 8) → (4, 8)",)


def test_the_order_of_independent_statements_is_not_counted():
    def first_a(m, x):
        a, b = m.a(x), m.b(x)
        return a / b + a

    def first_b(m, x):
        b, a = m.b(x), m.a(x)
        return a + a / b

    assert between(Net(first_a, a=mlp(), b=mlp()), Net(first_b, a=mlp(), b=mlp())) == []


@needs_shapes
def test_precision_is_one_change():
    (message,) = messages(captured(Lit(net=Stack(6))), captured(Lit(net=Stack(6)), precision="bf16-mixed"))
    assert message.startswith("precision: float32 → bfloat16 + float32 (")
    assert messages(recorded(mlp(), X), recorded(mlp().double(), X.double())) == ["precision: float32 → float64"]


def at(index, edit):
    return lambda model: edit(model.layers[index])


def setting(name, value):
    return lambda module: setattr(module, name, value() if isinstance(value, type) else value)


def rename(module):
    module.ln = module.norm
    del module.norm
    module.forward = lambda x: x + module.mlp(module.ln(x))


EDITS = {
    "layers.7.mlp.1: Gelu → Relu": at(7, lambda block: block.mlp.__setitem__(1, nn.ReLU())),
    "layers.7.mlp.1: Gelu approximate none → tanh": at(7, lambda block: block.mlp.__setitem__(1, nn.GELU("tanh"))),
    "layers.7.mlp.2: Dropout added": at(7, lambda block: block.mlp.insert(2, nn.Dropout())),
    "layers.7.mlp.1: Gelu removed": at(7, lambda block: block.mlp.pop(1)),
    "layers.7: skip connection lost (Add removed)": at(7, setting("join", lambda x, y: y)),
    "layers.7: Add → Mul": at(7, setting("join", torch.mul)),
    "layers.7: the input of Add from Add is now detached (or is data)": at(
        7, setting("join", lambda x, y: x.detach() + y)
    ),
    "layers.7: Add takes Linear (layers.7.mlp.2) in place of Add (layers.6)": at(
        7, setting("join", lambda x, y: y + y)
    ),
    "layers.7 no longer reaches the loss": at(7, setting("join", lambda x, y: x + y.detach())),
    "layers.7.mlp: now frozen": at(7, lambda block: block.mlp.requires_grad_(False)),
    "layers.7.mlp.0.bias was removed": at(7, lambda block: setattr(block.mlp[0], "bias", None)),
    "layers.7.norm: renamed to ln": at(7, rename),
    "layers.7.norm (LayerNorm) was removed": at(7, setting("norm", nn.Identity)),
    "layers.7.mlp.0.weight: shape (8, 4) → (16, 4), and 2 more parameters in layers.7.mlp.{0,2}": at(
        7, lambda block: setattr(block, "mlp", Block(hidden=16).mlp)
    ),
    "layers.0–11.mlp.1: Gelu → Relu (12 places)": lambda model: [b.mlp.__setitem__(1, nn.ReLU()) for b in model.layers],
    "layers.0–11.norm: renamed to ln (12 places)": lambda model: [rename(block) for block in model.layers],
    "layers: 12 → 24 layers of Block": lambda model: model.layers.extend(Block() for _ in range(12)),
    "layers: 12 → 11 layers of Block": lambda model: model.layers.pop(4),
    "embed, layers.0–2: now frozen": lambda model: nn.ModuleList([model.embed, model.layers[:3]]).requires_grad_(False),
    "head: Linear → Sequential": lambda model: setattr(model, "head", mlp()),
}


@pytest.mark.parametrize("message", EDITS)
def test_one_edit_in_a_deep_model_is_one_sentence(message):
    model = Stack(12)
    other = edited(model, EDITS[message])
    a, b = recorded(model, X), recorded(other, X)
    changes = diff(a, b)
    assert [change.message for change in changes.changes] == [message]
    assert changes.ops_added - changes.ops_removed == b.ops - a.ops
    assert a.fingerprint != b.fingerprint
    assert len(diff(b, a).changes) == len(diff(traced(model, X), traced(other, X)).changes) == 1
    boxes = svg_boxes(drawn(changes))
    assert len(boxes) <= 16
    assert any(sign in box for box in boxes for sign in ("| + ", "| − ", "| ~ "))


def test_attributes():
    softmax = [nn.Sequential(nn.Linear(4, 4), nn.Softmax(dim)) for dim in (1, 0)]
    assert between(*softmax) == ["1: Softmax dim 1 → 0"]
    convs = [nn.Sequential(nn.Conv1d(1, 1, 1, stride)) for stride in (1, 2)]
    assert between(*convs, X[:, None]) == ["0: Convolution stride (1) → (2)"]


@needs_shapes
def test_a_dropped_loss_term():
    def losses(both):
        return lambda m, x: (
            m.net(x).pow(2).mean() + 0.1 * m.net[0].weight.abs().sum() if both else m.net(x).pow(2).mean()
        )

    assert between(Net(losses(True), net=mlp()), Net(losses(False), net=mlp())) == [
        "loss: loss term Abs dropped (Abs, Sum, Mul, Add)"
    ]


def test_swapped_arguments_and_swapped_outputs():
    pair = lambda f: Net(lambda m, x: f(*m.fc(x).chunk(2, 1)), fc=nn.Linear(4, 4))  # noqa: E731
    assert len(between(pair(lambda a, b: a.exp() - b), pair(lambda a, b: b - a.exp()))) == 1
    assert len(between(pair(lambda a, b: a.exp() - b), pair(lambda a, b: b.exp() - a))) == 1


def recurrence(steps, style, act=torch.tanh):
    def forward(m, x):
        h, states = torch.zeros(2, 4) if style != "solver" else m.fc(x), []
        inputs = m.fc(x)[None].expand(steps, 2, 4)
        for t in range(steps):
            if style == "solver":
                h = h + 0.1 * act(h)
            else:
                h = act(m.cell(inputs[t], h) if style == "cell" else h @ m.cell.weight_hh[:4] + inputs[t])
            states.append(h)
        return torch.stack(states) if style == "stacked" else h + inputs[0] + m.cell.weight_ih.sum()

    return Net(forward, fc=nn.Linear(4, 4), cell=nn.GRUCell(4, 4))


@pytest.mark.parametrize("style", ["cell", "by hand", "stacked", "solver"])
def test_a_longer_loop_and_an_edit_in_every_turn_are_one_sentence_each(style):
    short, long = (recorded(recurrence(turns, style), X) for turns in (20, 50))
    (longer,) = messages(short, long)
    assert longer.endswith("the loop runs 20 → 50 times")
    (shorter,) = messages(long, short)
    assert shorter.endswith("the loop runs 50 → 20 times")
    assert between(recurrence(200, style), recurrence(200, style, torch.sin)) == ["loss: Tanh → Sin (200 places)"]


def test_optimizer_membership_and_losses():
    whole, part = captured(Lit()), captured(Lit(optimizers=lambda m: adam(m.net[0])))
    assert messages(whole, part) == ["net.2: optimizer Adam → none"]
    assert whole.fingerprint != part.fingerprint
    assert whole.graph().fingerprint == part.graph().fingerprint
    assert messages(captured(gan()), captured(gan(critic_steps=9))) == ["generator: this loss is gone"]


def test_a_wrapped_model_is_a_rename():
    inner = Net(lambda m, x: m.b(m.a(x)), a=mlp(4, 4), b=mlp())
    assert between(inner, Net(lambda m, x: m.net(x), net=inner)) == ["a, b: renamed, now under net"]


ACTS = [nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid]
LOCAL_EDITS = [
    lambda block, rng: block.mlp.__setitem__(1, nn.SiLU()),
    lambda block, rng: block.mlp.insert(rng.randrange(1, 3), rng.choice(ACTS)()),
    lambda block, rng: block.mlp.pop(1),
    lambda block, rng: setattr(block, "join", lambda x, y: y),
    lambda block, rng: setattr(block, "join", torch.sub),
    lambda block, rng: setattr(block, "join", lambda x, y: x.detach() + y),
    lambda block, rng: setattr(block.norm, "eps", 1e-5) or block.mlp[2].requires_grad_(False),
    lambda block, rng: setattr(block.mlp[0], "bias", None),
    lambda block, rng: rename(block),
]


@example(seed=73534, count=3, with_record=True)  # a lost skip and a detach, with one Add between them
@example(seed=7713, count=2, with_record=True)  # one block loses the activation that a distant one gains
@example(seed=56, count=3, with_record=False)  # the first block loses its skip, and then looks like the second
@given(st.integers(0, 2**32), st.integers(0, 3), st.booleans())
def test_random_edits_are_each_found_and_nothing_else_is(seed, count, with_record):
    rng = random.Random(seed)
    model = Stack(0)
    model.layers.extend(Block(hidden=rng.choice([4, 8]), act=rng.choice(ACTS)) for _ in range(rng.randint(7, 14)))
    places = rng.sample(range(0, len(model.layers), 2), count)
    other = edited(model, lambda m: [rng.choice(LOCAL_EDITS)(m.layers[place], rng) for place in places])
    graph_of = recorded if with_record else traced
    edits = [edit for change in diff(graph_of(model, X), graph_of(other, X)).changes for edit in change.edits]
    assert len(edits) == count
    if with_record:
        assert sorted(int(edit.subject.split(".")[1]) for edit in edits) == sorted(places)


@given(programs.programs, programs.programs, programs.programs, programs.programs)
def test_same_means_the_same_fingerprint(before, old, new, after):
    model = nn.ParameterDict(programs.leaves())
    a, again, b = (
        trace(programs.run(before + mid + after, model.values())[-1].sum(), model) for mid in (old, old, new)
    )
    assert not diff(a, again)
    changes = diff(a, b)
    assert changes.same == (a.fingerprint == b.fingerprint)
    assert changes.same or changes.ops_added - changes.ops_removed == b.ops - a.ops
    MergedGraph(changes).graph.lint()


@given(programs.models)
def test_a_graph_is_the_same_as_its_own_record_and_its_own_dot(model):
    graph = recorded(model, torch.randn(3, 3))
    graph.save("graph.json")
    graph.save("graph.dot")
    from_json, from_dot = load("graph.json").graph(), load("graph.dot").graph()
    assert from_json == graph
    assert messages(from_dot, graph) == messages(graph, from_json) == []
    assert (from_dot.ops, from_dot.leaves) == (graph.ops, graph.leaves)


def test_the_picture_and_the_report(tmp_path):
    model = Stack(30)
    other = edited(model, at(7, lambda block: block.mlp.__setitem__(1, nn.ReLU())))
    other.add_module("<script>", nn.Linear(1, 1))
    changes = diff(recorded(model, X), recorded(other, X))
    changes.save("diff.svg")
    boxes = svg_boxes((tmp_path / "diff.svg").read_bytes())
    assert sorted(box.split(" | ")[0] + box[-9:] for box in boxes if "added" in box or "removed" in box) == [
        "1 · GELU− removed",
        "1 · ReLU| + added",
    ]
    assert "layers.8–29, head" in svg_text((tmp_path / "diff.svg").read_bytes())
    changes.save("diff.html")
    page = (tmp_path / "diff.html").read_text()
    assert "&lt;script&gt; (Linear) was added" in page
    assert "<svg" in page
    assert "<script" not in page
    assert "src=" not in page


def test_a_tensor_is_refused():
    with pytest.raises(GraphError, match="trace a tensor first"):
        diff(X, X)


def test_a_graph_pinned_to_a_file():
    def graph():
        model = mlp()
        with record(model) as recording:
            return recording.trace(F.mse_loss(model(X), X[:, :1]))

    graph().save("pinned.json")
    assert load("pinned.json").fingerprint == graph().fingerprint


@pytest.mark.parametrize(("kind", "is_rename"), [(nn.Linear, True), (type("Dense", (nn.Linear,), {}), False)])
def test_only_a_module_of_the_same_class_is_renamed(kind, is_rename):
    body = mlp(4, 4, 4)
    before = Net(lambda m, x: m.head(m.body(x)), body=body, head=nn.Linear(4, 1))
    after = Net(lambda m, x: m.out(m.body(x)), body=body, out=kind(4, 1))
    assert ("head: renamed to out" in between(before, after)) == is_rename
