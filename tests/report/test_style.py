from bayes_cardio.report import style
from bayes_cardio.surrogates.methods import METHODS


def test_assign_colours_is_distinct_and_stable():
    colours = style.assign_colours(["custom", *METHODS])
    assert len(set(colours.values())) == len(colours)
    assert all(style.assign_colours([name]) == {name: colours[name]} for name in METHODS)
