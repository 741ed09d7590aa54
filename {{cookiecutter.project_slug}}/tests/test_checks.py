"""To test a check, plant its bug in a healthy set-up, and see that it fires then and not before."""


def fired(setup):
    return {finding.check for finding in setup.preflight().findings}


def test_a_tiny_validation_split_is_reported(make_setup):
    setup = make_setup()
    assert "enough_validation" not in fired(setup)
    setup.val.dataset = [setup.val.dataset[index] for index in range(3)]
    assert "enough_validation" in fired(setup)


def test_a_weight_that_is_not_finite_stops_the_run(make_setup):
    setup = make_setup()
    next(setup.model.parameters()).data.fill_(float("nan"))
    report = setup.preflight()
    assert not report.passed
    assert report.findings[0].check == "parameters_not_finite"
