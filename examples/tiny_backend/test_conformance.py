from isoeval_conformance import parametrize_with_rules


@parametrize_with_rules("tiny")
def test_conformance(rule):
    rule()
