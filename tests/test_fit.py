"""`fit`, on synthetic data."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.utils.data import DataLoader, TensorDataset

X = np.random.default_rng(0).standard_normal((70, 2))
LABELS = (X.sum(1) > 0).astype(np.int64)


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def trained(validation, **options):
    hy.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 2))
    optimizer = hy.optim.SGD(model.parameters(), lr=0.5)
    options = {"epochs": 6, "progress": False, "metrics": {"accuracy": accuracy}, **options}
    return model, hy.fit(model, (X, LABELS), nn.CrossEntropyLoss(), optimizer, validation=validation, **options)


def loss_of(model, labels):
    return nn.functional.cross_entropy(model(hy.tensor(X).float()), hy.tensor(labels)).item()


def test_it_learns_and_reports_means_over_samples(capsys):
    model, history = trained(DataLoader(TensorDataset(hy.tensor(X).float(), hy.tensor(LABELS)), 64), progress=True)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"] and not model.training
    assert history["val_accuracy"][-1] > 0.95 and history["loss"][-1] < history["loss"][0]
    assert history["val_loss"][-1] == pytest.approx(loss_of(model, LABELS), rel=1e-5)
    assert "epoch 6" in capsys.readouterr().out


def test_compiled_steps_give_the_same_history():
    eager, compiled = (trained((X, LABELS), jit=jit, batch_size=35)[1] for jit in (False, True))
    np.testing.assert_allclose(compiled["loss"], eager["loss"], rtol=1e-4)


def test_early_stopping_puts_the_best_weights_back():
    model, history = trained((X, 1 - LABELS), patience=2)
    assert len(history["loss"]) == 3 and history.best_epoch == 0
    assert loss_of(model, 1 - LABELS) == pytest.approx(history["val_loss"][0], rel=1e-5)


def test_a_scheduler_steps_once_in_each_epoch():
    model = nn.Linear(2, 2)
    optimizer = hy.optim.SGD(model.parameters(), lr=1.0)
    halving = hy.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    hy.fit(model, (X, LABELS), nn.CrossEntropyLoss(), optimizer, epochs=3, scheduler=halving, progress=False)
    assert halving.get_last_lr() == [0.125]


@pytest.mark.slow
def test_the_history_plots(tmp_path):
    history = trained((X, LABELS))[1]
    figure = history.plot(tmp_path / "history.png")
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [history["loss"], history["val_loss"]]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("data", "options"), [((X, LABELS), {"patience": 2}), (iter([]), {}), ([], {}), ((X,), {}), ((X, X[:3]), {})]
)
def test_bad_arguments_are_refused(data, options):
    with pytest.raises(hy.Error):
        hy.fit(nn.Linear(2, 2), data, nn.MSELoss(), progress=False, **options)
