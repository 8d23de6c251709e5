import pandas as pd


def assert_same(ours, theirs):
    """Two scorecards, or two experiments' findings, are equal to the last bit."""
    for name, value in vars(ours).items():
        other = getattr(theirs, name)
        if isinstance(value, pd.DataFrame):
            pd.testing.assert_frame_equal(value, other, check_exact=True)
        elif name == "experiments":
            assert value.keys() == other.keys()
            for experiment in value:
                assert_same(value[experiment], other[experiment])
        else:
            assert value == other, name
