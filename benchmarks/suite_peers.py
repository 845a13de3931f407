"""CatBoost and RealMLP for suites.py.

Each returns quantiles (levels, rows), or probabilities (rows, classes) of the sorted labels.
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from suite_data import TableSplit

FOLD_COUNT = 5


def predict_catboost(split: TableSplit, levels: np.ndarray, seed: int) -> np.ndarray:
    """Average five early-stopped models. Quantiles are scaled out-of-fold residuals."""
    from catboost import CatBoost, Pool

    x, x_test = (_convert_text(frame) for frame in (split.x_train, split.x_test))
    text_columns = list(x.select_dtypes(object))

    def cross_fit(y: np.ndarray, kind: str, **objective: object) -> tuple[np.ndarray, np.ndarray]:
        settings = {"iterations": 1500, "learning_rate": 0.06, "early_stopping_rounds": 40}
        settings |= {"thread_count": 1, "verbose": False, "allow_writing_files": False}
        folds, held_out, tested = (
            [*KFold(FOLD_COUNT, shuffle=True, random_state=seed).split(x)],
            [],
            [],
        )
        for fold in folds:
            train, validation = (Pool(x.iloc[rows], y[rows], text_columns) for rows in fold)
            model = CatBoost(settings | objective | {"random_seed": seed})
            model.fit(train, eval_set=validation)
            held_out.append(model.predict(validation, kind))
            tested.append(model.predict(x_test, kind))
        order = np.concatenate([rows for _, rows in folds]).argsort()
        return np.concatenate(held_out)[order], np.mean(tested, axis=0)

    if split.task == "classification":
        classes, codes = np.unique(split.y_train, return_inverse=True)
        multiclass = {"loss_function": "MultiClass", "classes_count": len(classes)}
        objective = {"loss_function": "Logloss"} if len(classes) == 2 else multiclass
        return cross_fit(codes, "Probability", **objective)[1]
    fitted, mean = cross_fit(split.y_train.to_numpy(), "RawFormulaVal")
    residuals = split.y_train.to_numpy() - fitted
    floor = 0.05 * abs(residuals).mean()
    fitted_scale, scale = (each.clip(floor) for each in cross_fit(abs(residuals), "RawFormulaVal"))
    return mean + np.quantile(residuals / fitted_scale, levels)[:, None] * scale


def predict_realmlp(split: TableSplit, levels: np.ndarray, seed: int) -> np.ndarray:
    """Fit pytabkit's tuned defaults for 64 epochs, with medians for missing numbers."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    medians = split.x_train.median(numeric_only=True)
    x, x_test = (_convert_text(frame.fillna(medians)) for frame in (split.x_train, split.x_test))
    settings = {"n_epochs": 64, "batch_size": 128, "n_threads": 1, "random_state": seed}
    settings |= {"device": "cpu"}
    if split.task == "classification":
        classifier = RealMLP_TD_Classifier(
            **settings, use_ls=False, val_metric_name="cross_entropy"
        )
        return classifier.fit(x, split.y_train.to_numpy(str)).predict_proba(x_test)
    metric = f"multi_pinball({','.join(f'{level:g}' for level in levels)})"
    regressor = RealMLP_TD_Regressor(**settings, train_metric_name=metric, val_metric_name=metric)
    return regressor.fit(x, split.y_train.to_numpy()).predict(x_test).T


PEERS = {"catboost": predict_catboost, "realmlp": predict_realmlp}
PACKAGES = {"catboost": "catboost", "realmlp": "pytabkit"}


def _convert_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with Python strings, and no missing values, in its non-numeric columns."""
    text = frame.select_dtypes(exclude="number")
    return frame.assign(**{name: text[name].map(str).fillna("").astype(object) for name in text})
