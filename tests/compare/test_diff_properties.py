"""Several random edits at once, which may touch: each is told, nothing else is, and the counts are true."""

import copy
from collections import Counter
from dataclasses import dataclass, field

import programs
import torch
from helpers import needs_shapes, recorded
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_graphviz import diff, record, trace
from lightning_graphviz.compare.changes import SideNode

X = torch.randn(3, 4)
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid]


@dataclass
class BlockPlan:
    activation: type
    hidden: int = 6
    norm: str = "norm"  # its name; empty for none
    dropout: bool = False
    extra: bool = False
    skip: bool = True
    frozen: bool = False
    adapter: bool = False
    slope: float = 0.1


@dataclass
class Plan:
    blocks: list
    penalty: bool = False
    second_head: bool = False
    told: list = field(default_factory=list)  # the kind and the subject of each edit
    added: int = 0
    removed: int = 0


class Planned(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan
        if plan.norm:
            self.add_module(plan.norm, nn.LayerNorm(4))
        self.up = nn.Linear(4, plan.hidden)
        self.act = plan.activation()
        if plan.dropout:
            self.drop = nn.Dropout()
        self.down = nn.Linear(plan.hidden, 4).requires_grad_(not plan.frozen)
        self.gate = nn.LeakyReLU(plan.slope)
        if plan.extra:
            self.extra = nn.Linear(4, 4)
        if plan.adapter:
            self.adapter = nn.Linear(4, 4)

    def forward(self, x):
        h = x
        for name, layer in self.named_children():
            h = h + layer(h) if name == "adapter" else layer(h)
        return x + h if self.plan.skip else h


class Model(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(map(Planned, plan.blocks))
        self.head = nn.Linear(4, 1)
        if plan.second_head:
            self.second = nn.Linear(4, 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        fit = self.head(x).pow(2).mean()
        total = fit
        if self.plan.penalty:
            penalty = x.abs().mean()
            total = total + 0.1 * penalty
        if self.plan.second_head:
            other = self.second(x).exp().mean()
            total = total + other
        return total


# For each: the field and its new value; the kind and the subject below the block; the ops added and removed.
BLOCK_EDITS = [
    ("activation", nn.SiLU, "replaced", ".act", 1, 1),
    ("hidden", 9, "shape", ".up.weight", 0, 0),
    ("norm", "", "removed", ".norm", 0, 1),
    ("norm", "ln", "renamed", ".norm", 0, 0),
    ("slope", 0.2, "attribute", ".gate", 0, 0),
    ("dropout", True, "added", ".drop", 1, 0),
    ("extra", True, "added", ".extra", 2, 0),
    ("skip", False, "removed", "", 0, 1),
    ("frozen", True, "frozen", ".down", 0, 1),
    ("adapter", True, "added", ".adapter", 3, 0),
]


def edit_block(plan, at, name, value, kind, subject, added, removed):
    setattr(plan.blocks[at], name, value)
    return [(kind, f"blocks.{at}{subject}")], added, removed


def add_penalty(plan):
    plan.penalty = True
    return [("added", "loss")], 4, 0


def add_head(plan):
    plan.second_head = True
    return [("added", "second"), ("added", "loss")], 5, 0


def add_block(plan):
    plan.blocks.append(BlockPlan(nn.ELU))
    return [("depth", "blocks")], 8, 0


@st.composite
def edited_plans(draw):
    plan = Plan([BlockPlan(act) for act in draw(st.lists(st.sampled_from(ACTIVATIONS), min_size=2, max_size=4))])
    near = st.integers(max(0, len(plan.blocks) - 2), len(plan.blocks) - 1) | st.just(0)  # so that edits often touch
    choices = st.tuples(near, st.sampled_from(BLOCK_EDITS)) | st.sampled_from([add_penalty, add_head, add_block])
    one_field = lambda choice: choice if callable(choice) else (choice[0], choice[1][0])  # noqa: E731
    other = copy.deepcopy(plan)
    for choice in draw(st.lists(choices, min_size=2, max_size=4, unique_by=one_field)):
        told, added, removed = choice(other) if callable(choice) else edit_block(other, choice[0], *choice[1])
        other.told += told
        other.added += added
        other.removed += removed
    # One Add for another in the same place is as truly told as a rewiring.
    assume(not any(block.adapter and not block.skip for block in other.blocks))
    return plan, other


def graph_of(plan):
    model = Model(plan)
    with record(model) as recording:
        return recording.trace(model(X))


def edits_of(changes):
    return [(change.kind, edit) for change in changes.changes for edit in change.edits]


def assert_each_node_is_told_once(changes):
    told = Counter(spot for _, edit in edits_of(changes) for spot in edit.spots)
    for number, pair in enumerate(changes.pairs):
        for side, nodes in (("old", pair.removed), ("new", pair.added)):
            assert [node for node in nodes if told[SideNode(number, side, node)] != 1] == []


OPPOSITES = {"added": "removed", "frozen": "unfrozen", "reached": "unreached", "tied": "untied"}
OPPOSITES |= {after: before for before, after in OPPOSITES.items()}


def assert_mirrored(changes, back):
    assert (changes.ops_added, changes.ops_removed) == (back.ops_removed, back.ops_added)
    assert [pair.pairs for pair in changes.pairs] == [pair.back for pair in back.pairs]
    kinds = Counter(OPPOSITES.get(kind, kind) for kind, _ in edits_of(changes))
    assert kinds == Counter(kind for kind, _ in edits_of(back))


@needs_shapes
@given(edited_plans())
def test_each_edit_is_told_and_nothing_else_is(plans):
    plan, other = plans
    old, new = graph_of(plan), graph_of(other)
    changes = diff(old, new)
    found = [(kind, edit.subject) for kind, edit in edits_of(changes)]
    widths = [subject for kind, subject in other.told if kind == "shape"]
    merged = [("shape", subject) for subject in sorted(widths)[1:]]  # one width that changed is one edit
    assert sorted(found + merged) == sorted(other.told), changes
    assert (changes.ops_added, changes.ops_removed) == (other.added, other.removed), changes
    assert_each_node_is_told_once(changes)
    assert_mirrored(changes, diff(new, old))


@example(before=[(0, 0, 0)], old=[(0, 0, 0)], new=[(0, 0, 0), (0, 2, 1)], after=[(0, 0, 37)])
@example(
    before=[(0, 0, 1), (0, 0, 0), (0, 0, 0), (0, 2, 1), (0, 0, 0)],
    old=[(0, 0, 0), (0, 0, 0)],
    new=[(0, 1, 1)],
    after=[(0, 0, 1), (0, 0, 11), (0, 0, 0)],
)
@given(programs.programs, programs.programs, programs.programs, programs.programs)
def test_any_two_programs_are_told_completely(before, old, new, after):
    model = nn.ParameterDict(programs.leaves())
    a, b = (trace(programs.run(before + mid + after, model.values())[-1].sum(), model) for mid in (old, new))
    changes = diff(a, b)
    assert_each_node_is_told_once(changes)
    if changes:
        assert_mirrored(changes, diff(b, a))


@settings(max_examples=settings().max_examples // 3)
@given(programs.models, programs.models)
def test_any_two_models_are_told_completely(one, other):
    a, b = recorded(one, X[:, :3]), recorded(other, X[:, :3])
    changes = diff(a, b)
    assert changes or a.fingerprint == b.fingerprint
    assert_each_node_is_told_once(changes)
    if changes:
        assert changes.ops_added - changes.ops_removed == b.ops - a.ops
        assert_mirrored(changes, diff(b, a))
