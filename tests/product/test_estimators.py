import numpy as np
import pytest
from sklearn.datasets import load_wine, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import cumulantnet as cn
from benchmarks import tables
from cumulantnet.estimators import CumulantClassifier, CumulantRegressor

QUICK = {"hidden_layer_sizes": (16, 16), "steps": 30, "lr": 0.05, "random_state": 0}


@pytest.mark.parametrize("kind", [CumulantClassifier, CumulantRegressor])
def test_scikit_learns_own_checks_pass(kind):
    check_estimator(kind(**QUICK, components=1), on_skip=None)


def test_a_search_finds_that_moons_need_components():
    pipeline = make_pipeline(StandardScaler(), CumulantClassifier(**QUICK | {"steps": 150}))
    search = GridSearchCV(pipeline, {"cumulantclassifier__components": [1, 4]}, cv=2)
    search.fit(*make_moons(400, noise=0.1, random_state=0))
    assert search.best_params_ == {"cumulantclassifier__components": 4} and search.best_score_ > 0.97


def test_classes_that_arrive_one_by_one_end_as_if_all_at_once():
    samples, index = load_wine(return_X_y=True)
    labels, stepwise = np.array(["red", "amber", "white"])[index], CumulantClassifier(**QUICK, components=1)
    assert set(stepwise.partial_fit(samples[:59], labels[:59], classes=["red", "white"]).predict(samples)) == {"red"}
    assert stepwise.predict_proba(samples[:1]).tolist() == [[1, 0]]
    for rows in np.split(np.arange(59, 178), [40]):
        stepwise.partial_fit(samples[rows], labels[rows])
    whole = CumulantClassifier(**QUICK, components=1).fit(samples, labels)
    assert stepwise.classes_.tolist() == ["amber", "red", "white"] and stepwise.score(samples, labels) > 0.97
    np.testing.assert_allclose(stepwise.statistics_.cumulants.cov, whole.statistics_.cumulants.cov, atol=1e-8)


def test_a_regressor_learns_curves_in_any_units_from_pieces():
    samples = np.random.default_rng(0).uniform(-2, 2, size=(900, 1))
    targets = np.column_stack([1e6 + 1e3 * samples**2, 1e-3 * np.sin(2 * samples)])
    regressor = CumulantRegressor(**QUICK | {"steps": 200}, components=6)
    for rows in np.split(np.arange(900), 2):
        regressor.partial_fit(50 * samples[rows], targets[rows])
    assert (regressor.statistics_.count, len(regressor.statistics_.weights)) == (900, 6)
    assert regressor.score(50 * samples, targets) > 0.95


def test_a_data_frames_names_are_kept_and_checked():
    pytest.importorskip("pandas")
    frame, labels = load_wine(return_X_y=True, as_frame=True)
    classifier = CumulantClassifier(**QUICK).fit(frame, labels)
    assert classifier.statistics_.input_names == tuple(classifier.feature_names_in_) == tuple(frame)
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(frame.iloc[:, ::-1])
    stats = cn.estimate(frame.iloc[:, 1:], targets=frame["alcohol"])
    assert (stats.input_names, stats.target_names) == (tuple(frame)[1:], ("alcohol",))


@pytest.mark.parametrize(("table", "most"), [(tables.credit, 0.02), (tables.rings, -0.15)])
def test_standardised_flags_from_sites_do_as_well_as_logistic_regression(table, most):
    sites, (held, truth) = tables.sites_of(table, 400, seed=1)
    samples, labels = map(np.concatenate, zip(*sites, strict=True))
    scaled, classifier = StandardScaler().fit(samples).transform, CumulantClassifier(**QUICK | {"steps": 200})
    for rows, own in sites:
        classifier.partial_fit(scaled(rows), own)
    logistic = LogisticRegression().fit(scaled(samples), labels)
    ours, theirs = (log_loss(truth, each.predict_proba(scaled(held))) for each in (classifier, logistic))
    assert ours < theirs + most


def test_a_constant_target_is_met_exactly():
    samples = np.random.default_rng(0).normal(size=(60, 2))
    regressor = CumulantRegressor(**QUICK).fit(samples, np.column_stack([np.full(60, 1234.5), samples[:, 0]]))
    np.testing.assert_allclose(regressor.predict(10 * samples)[:, 0], 1234.5, rtol=1e-12)
