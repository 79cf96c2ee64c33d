import copy
import html
import shutil
import sys

import markupsafe
import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import tasks
from cumulantnet.cli import main

CLASS_NAMES = ["<script>document.title='x'</script>", '</title></svg><b id="x">&amp; {{ 7*7 }} $a_1$']
INPUT_NAMES = ['<i>width</i> & "height"', "Größe <!--"]


def trained(task, depth, activation=None, count=4000):
    widths = [2, *[10] * depth, 1]
    model = cn.mlp(widths, activation or cn.Quadratic(0.5), seed=0, dtype=torch.float64)
    cn.fit(model, task.components, steps=500, lr=1e-2, backend="torch")
    return model, *task.sample(count, seed=1)


@pytest.fixture(scope="module")
def xor():
    return trained(tasks.xor(), 1)


@pytest.fixture(scope="module")
def xor_explained(xor):
    return cn.explain(*xor, components=2, class_names=CLASS_NAMES, input_names=INPUT_NAMES)


def gap(description):
    return description.outputs[1, 0] - description.outputs[0, 0]


def test_xor_is_separated_by_covariance_through_the_tadpole(xor, xor_explained):
    result, (model, samples, _) = xor_explained, xor
    assert result.samples.accuracy == tasks.accuracy(*xor) > 0.9
    assert abs(gap(result.descriptions["mean"])) < 0.05 * gap(result.samples)
    assert gap(result.descriptions["covariance"]) == pytest.approx(gap(result.samples), rel=1e-9)
    assert result.descriptions["fourth order"].loss == pytest.approx(result.samples.loss, rel=1e-9)
    assert result.separated_by == "covariance"
    assert "Class covariance separates" in result.summary

    key = result.key_diagram
    assert (key.activation, key.order, key.id, key.formula) == (0, 1, "rr", "alpha*Sigma[r,r]")
    assert key.separation_lost == pytest.approx(1, abs=0.05)
    assert all(abs(other.separation_lost) < 0.05 for other in result.diagrams if other is not key)
    z = model[0](torch.from_numpy(samples[xor[2] == 1])).detach().numpy()
    np.testing.assert_allclose(key.value[1], 0.5 * z.var(0), rtol=1e-9)


def test_hills_are_separated_by_the_third_order():
    result = cn.explain(*trained(tasks.hills(), 2, count=10_000), components=2)
    gaps = {name: gap(each) / gap(result.samples) for name, each in result.descriptions.items()}
    assert result.samples.accuracy > 0.85
    assert abs(gaps["mean"]) < 0.2 and abs(gaps["covariance"]) < 0.2
    assert gaps["third order"] == pytest.approx(1, abs=0.1)
    assert gaps["fourth order"] == pytest.approx(1, abs=1e-9)  # the output is a quartic
    assert result.separated_by == "third order"
    assert "G3" in result.key_diagram.formula
    assert [layer.gaussian_holds for layer in result.layers] == [True, False, False]
    assert "stops holding at the input of " + result.layers[1].name in result.summary


@pytest.mark.parametrize(("activation", "truncation"), [(cn.Quadratic(0.3), 2), (cn.Quadratic(0.3), 3), (nn.Tanh(), 2)])
@pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")
def test_contributions_add_up_and_masks_give_the_loss_changes(activation, truncation):
    samples, labels = tasks.xor().sample(200, seed=2)
    model = cn.mlp([2, 4, 3, 1], activation, seed=1, dtype=torch.float64)
    result = cn.explain(model, samples, labels, order=3, components=1, truncation=truncation)
    stats = cn.estimate(samples, labels, order=3)
    for index, layer in enumerate(cn.propagate_layers(model, stats.cumulants, truncation, "torch")[:-1]):
        for order in range(1, truncation + 1):
            parts = [each for each in result.diagrams if (each.activation, each.order) == (index, order)]
            np.testing.assert_allclose(sum(each.value for each in parts), layer.after[order].detach(), atol=1e-10)
            assert sum(each.share for each in parts) == pytest.approx(1)
    whole = cn.loss(model, stats, truncation, "torch", allow_invalid=True).item()
    assert result.descriptions["third order"].loss == pytest.approx(whole)
    for each in result.diagrams[:5]:
        without = cn.loss(model, stats, truncation, "torch", mask={each.activation: [each.id]}, allow_invalid=True)
        assert each.loss_change == pytest.approx(without.item() - whole, abs=1e-10)
    assert result.html().count('class="drawing"') == len(result.diagrams)


def test_layer_shapes_are_those_of_the_samples(xor, xor_explained):
    model, samples, labels = xor
    z = [model[0](torch.from_numpy(samples[labels == k])).detach().numpy() for k in (0, 1)]
    first = xor_explained.layers[0]
    assert first.skewness == pytest.approx(np.median(np.abs([scipy.stats.skew(each) for each in z])))
    assert first.kurtosis == pytest.approx(np.median(np.abs([scipy.stats.kurtosis(each) for each in z])))
    assert first.covariance_error["mean"] == pytest.approx(1)
    assert max(first.covariance_error["covariance"], first.covariance_error["mixture"]) < 1e-10


def test_no_description_is_faithful_to_a_network_that_needs_more():
    """Both classes have mean 0 and variance 1; they differ in |x|, which only the fourth order would see."""
    samples = np.array([-1.0, 1.0] * 8 + [-2.0, 2.0, 0, 0, 0, 0, 0, 0] * 2)[:, None]
    model = nn.Sequential(nn.Linear(1, 1), cn.Polynomial([1, 0, -4 / 3, 0, 1 / 3]))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    labels = np.repeat([0, 1], 16)
    result = cn.explain(model, samples, labels, order=2, components=1)
    assert result.samples.accuracy == 1
    assert (result.separated_by, result.faithful, result.key_diagram) == (None, None, None)
    assert "No description tried is faithful" in result.summary


def test_a_network_that_separates_nothing_is_said_to():
    model = cn.mlp([2, 3, 1], seed=0)
    nn.init.zeros_(model[-1].weight)
    result = cn.explain(model, tasks.xor().sample(100), order=2)
    assert result.separated_by is None
    assert "does not separate" in result.summary
    assert "nan" not in result.html()


def test_one_sample_a_class_is_described_by_its_mean():
    result = cn.explain(cn.mlp([2, 3, 1], seed=0), [[0.1, 0.7], [0.3, -0.2]], [False, True])
    assert result.faithful == "mean"
    assert all(layer.gaussian_holds for layer in result.layers)


def test_images_text_labels_and_a_part_of_the_classes():
    generator = torch.Generator().manual_seed(0)
    layers = [nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)]
    model = nn.Sequential(*layers)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    before = copy.deepcopy(model.state_dict())
    images, labels = torch.randn(60, 1, 3, 3, generator=generator), ["ant", "cat"] * 30
    result = cn.explain(model, images, labels, order=2, rank=4, class_names=["cat", "bee", "ant"])
    assert model.training and all(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert result.class_names == ("cat", "ant")
    np.testing.assert_allclose(result.samples.outputs[0], model.eval()(images[1::2]).mean(0).detach(), atol=1e-5)
    assert result.samples.accuracy == tasks.accuracy(model, images, [2, 0] * 30)
    assert "4 principal directions" in result.html()


def test_a_relu_network_on_mnist(mnist_dir):
    mnist = tasks.mnist(mnist_dir)
    model = cn.mlp([784, 50, 10], nn.ReLU(), seed=0)
    samples, labels = mnist.train
    cn.fit_samples(model, samples, np.eye(10)[labels], steps=2000, lr=3e-3, batch_size=100, backend="torch")
    result = cn.explain(model, mnist.test, rank=30, components=2)
    assert result.samples.accuracy == pytest.approx(tasks.accuracy(model, *mnist.test), abs=1e-3)
    assert result.samples.accuracy > 0.9
    assert result.separated_by == "mean"
    errors = result.layers[-1].covariance_error
    assert errors["fourth order"] < errors["covariance"]
    assert result.html().count("<figcaption>") == 2 * 10  # each class has its kernels and its output


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": None}, "needs labels"),
        ({"labels": [0] * 6}, "one class"),
        ({"labels": [0, 1, 2] * 2}, "3 classes, but the model tells 2"),
        ({"samples": np.full((6, 2), np.nan)}, "NaN"),
        ({"samples": np.ones((6, 3))}, "features"),
        ({"samples": 1e60 * np.eye(6, 2)}, "overflow"),
        ({"order": 5}, "2, 3 or 4"),
        ({"truncation": "exact"}, "truncation"),
        ({"class_names": ["a"]}, "1 class names"),
        ({"class_names": 3}, "class_names must be a list"),
        ({"input_names": "ab"}, "input_names must be a list"),
        ({"input_names": ["a"]}, "1 input names"),
        ({"model": "net.safetensors"}, "torch.nn.Module"),
    ],
)
def test_refusals(changes, cause):
    arguments = {"model": cn.mlp([2, 3, 1], seed=0), "samples": np.eye(6, 2), "labels": [0, 1] * 3}
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.explain(**arguments | changes)


def test_notebook_view_holds_the_page(xor_explained):
    view = xor_explained._repr_html_()
    assert view.count("<") == 2
    assert html.escape(xor_explained.html()) in view


def test_without_graphviz_the_page_has_formulas(xor_explained, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(cn.CumulantNetWarning, match="pip install pygraphviz"):
        assert '<div class="drawing">alpha*Sigma[r,r]</div>' in xor_explained.html()


def test_command_keeps_the_names_of_a_file_as_text(xor, tmp_path, capsys):
    model, samples, labels = xor
    names, columns = ["<b>even</b>", "odd & [red]"], ["<u>x</u>", "y"]
    cn.save_model(model, tmp_path / "net", class_names=names, input_names=columns)
    rows = [f"{y},{names[label]},{x}" for (x, y), label in zip(samples[:400], labels, strict=False)]
    (tmp_path / "data.csv").write_text("\n".join(["y,kind,<u>x</u>", *rows]))
    command = ["explain", str(tmp_path / "net"), str(tmp_path / "data.csv"), "--label", "kind", "--out"]
    assert main([*command, str(tmp_path / "data.csv")]) == 2
    assert main([*command, str(tmp_path / "report.html")]) == 0
    assert "Class covariance separates" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(html.escape(name) in page for name in names + columns)
    assert "<b>" not in page and "<u>" not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_page_in_a_browser(xor_explained, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    path = tmp_path / "report.html"
    xor_explained.save(path)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_page(offline=True)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert (requests, complaints) == ([path.as_uri()], [])
        assert page.locator("h2").all_inner_texts() == ["By order", "By diagram", "By kernel", "By layer", "The output"]
        assert page.title() == page.locator("h1").inner_text() == "Class covariance separates the classes."

        assert page.locator("script, #x, .inputs i").count() == 0
        assert page.locator("#output figcaption").all_inner_texts() == CLASS_NAMES
        assert page.locator("#output svg > title").all_text_contents() == CLASS_NAMES
        assert page.locator(".inputs code").all_inner_texts() == INPUT_NAMES

        drawings = page.locator(".drawing > svg").all()
        assert len(drawings) == len(xor_explained.diagrams) == 10
        assert all(drawing.bounding_box()["height"] > 60 for drawing in drawings)
        assert page.locator("#diagram .key").get_attribute("data-id") == "rr"
        accuracies = page.locator("#order tbody").first.locator("td:nth-child(5)").all_inner_texts()
        assert [text.endswith("%") for text in accuracies] == [False, *[True] * 5]
        assert page.locator("#output .curve").count() == 2 * 3
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


def test_the_right_covariance_with_another_shape_is_said_to_be_so():
    """The square of a Gaussian has the skewness 2.83, though its mean and variance are predicted exactly."""
    model = nn.Sequential(nn.Linear(1, 1), cn.Polynomial([0, 0, 1]))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    points = scipy.stats.norm.ppf((np.arange(500) + 0.5) / 500)
    result = cn.explain(model, np.append(0.2 * points, points)[:, None], np.repeat([0, 1], 500), order=2, components=1)
    assert all(layer.gaussian_holds for layer in result.layers)
    assert "but not the shape at the output" in result.summary
    assert result.html().count('<span class="tag">another shape') == 1


def test_the_page_gives_each_layer_its_number_in_a_mask():
    page = cn.explain(cn.mlp([2, 3, 3, 1], seed=0), tasks.xor().sample(50), order=2, components=1).html()
    assert "layer 1 (Quadratic) <span>activation 0" in page
    assert "layer 3 (Quadratic) <span>activation 1" in page


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_classifier_of_logits_is_judged_by_its_cross_entropy(outputs):
    labels = np.arange(600) % 2
    samples = np.random.default_rng(0).normal(size=(600, 2)) + 2 * labels[:, None]
    model = nn.Linear(2, outputs).double().requires_grad_(False)
    model.weight[:], model.bias[:] = 0, 0
    model.weight[-1], model.bias[-1] = 2, -4
    margins = (2 * samples.sum(1) - 4) * (2 * labels - 1)
    for shift in (0, 100)[:outputs]:
        model.bias += shift
        result = cn.explain(model, samples, labels, order=2)
        assert result.objective == "cross_entropy" and "The loss is the cross-entropy" in result.html()
        assert result.samples.loss == pytest.approx(np.logaddexp(0, -margins).mean())
        assert result.samples.accuracy == np.mean(margins > 0)
        assert result.descriptions["covariance"].accuracy == pytest.approx(scipy.stats.norm.cdf(2**0.5), abs=0.02)
        assert result.faithful == "covariance"
    assert cn.explain(model, samples, labels, order=2, objective="squared_error").samples.loss > 10


def test_the_quadratic_kernel_is_all_of_a_quadratic_network(xor, xor_explained):
    (model, samples, _), (linear, quadratic) = xor, xor_explained._kernels.fits
    samples = torch.from_numpy(samples)
    torch.testing.assert_close(xor_explained.decomposition.model(samples), model(samples))
    assert quadratic == pytest.approx((1, 1, xor_explained.samples.accuracy))
    assert linear.explained < 0.05 and linear.accuracy < 0.7
    first, second = (f"<code><bdi>{markupsafe.escape(name)}</bdi></code>" for name in INPUT_NAMES)
    mixed = 2 * xor_explained.decomposition.kernels[2][0, 0, 1] * samples.std(0, correction=0).prod()
    assert f"{abs(mixed):.3f} {first} · {second}" in xor_explained.html()


def test_the_kernels_of_images_are_pictures():
    samples, labels = (each[:150] for each in tasks.digits().train)
    result = cn.explain(cn.mlp([64, 3, 10], seed=0), samples, labels, order=2, components=1)
    assert result.html().count('src="data:image/png') == 10 * 4
