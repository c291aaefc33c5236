from picture_checks import flaws

from lightning_graphviz import diff, load


def test_training_is_bit_identical(plain, watched):
    assert watched.weights == plain.weights
    assert watched.random_state == plain.random_state


def test_two_seeds_give_no_difference(case, watched, other_seed):
    assert watched.weights != other_seed.weights
    difference = diff(watched.folder, other_seed.folder)
    assert not difference.changes, difference
    assert difference.parted is None, difference
    # A hyperparameter is followed, in brackets, by the settings that took its value.
    differing = [setting.subject.partition(" (")[0] for setting in difference.settings]
    assert differing == ([case.stored_seed] if case.stored_seed else []), difference


def test_each_warning_is_a_true_one(case, watched, other_seed):
    expected = {(warning.code, warning.subjects) for warning in case.warnings}
    for run in (watched, other_seed):
        found = [warning for path in sorted(run.folder.glob("*/capture.json")) for warning in load(path).warnings]
        assert {(warning.code, warning.subjects) for warning in found} == expected, "\n".join(run.warned)
        # A failure of the callback, or a warning that it withdrew, is in no capture.
        assert set(run.warned) == set(map(str, found))


def test_the_picture_is_sound(watched):
    first = min(watched.folder.glob("*/capture.json"))
    for graph in load(first).graphs:
        assert flaws(first.with_name(f"{graph.name}.svg").read_bytes(), graph) == {}
