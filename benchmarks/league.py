"""The twelve-table benchmark: the default fusion against four baselines, on third-party sources."""

import numpy as np
from lightgbm import LGBMClassifier
from reporting import table, timed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold
from tabular import boosting, encode, features, log_loss, one_wrong, read_table, tables_in

import consilience as cs

# A binary table whose positive class has a lower prevalence than this is scored by average precision.
RARE = 0.1


def tuned_regression(X, y):
    """Choose the L2 penalty by cross-validation. A common weight on the rows divides the penalty by it."""

    def fitted(weight, rows):
        return LogisticRegression(max_iter=300).fit(X[rows], y[rows], sample_weight=np.full(len(rows), weight))

    def validation_loss(weight):
        total = 0
        for train, test in KFold(3, shuffle=True, random_state=0).split(X):
            model = fitted(weight, train)
            total += log_loss(y[test], model.classes_, model.predict_proba(X[test]))
        return total

    return fitted(min([0.03, 0.3, 3], key=validation_loss), np.arange(len(y)))


def baselines(X, y):
    """Return each baseline as a function from rows to probabilities, and the seconds that boosting took."""
    parts = encode(X, X)
    singles = {name: LogisticRegression(max_iter=300).fit(values, y) for name, values in parts.items() if values.size}
    best = min(singles, key=lambda name: log_loss(y, singles[name].classes_, singles[name].predict_proba(parts[name])))
    whole = np.hstack(list(parts.values()))
    stacker = tuned_regression(whole, y)
    boosted, seconds = timed(boosting().fit, whole, y)
    return {
        "Best source": lambda rows: singles[best].predict_proba(encode(rows, X)[best]),
        "Stacking": lambda rows: stacker.predict_proba(features(rows, X)),
        "Boosting": lambda rows: boosted.predict_proba(features(rows, X)),
    }, seconds


def trained_on_failures(X, y):
    """Train LightGBM with data augmentation: two more copies of the rows with one source wrong, of weight 0.15 each."""
    rng = np.random.default_rng(1)
    copies = np.vstack([features(rows, X) for rows in (X, one_wrong(X, rng), one_wrong(X, rng))])
    model = LGBMClassifier(n_estimators=200, num_leaves=12, learning_rate=0.05, reg_lambda=5, n_jobs=1, verbose=-1)
    model.fit(copies, np.tile(y, 3), sample_weight=np.repeat([1, 0.15, 0.15], len(y)))
    return lambda rows: model.predict_proba(features(rows, X))


def is_rare(y):
    return len(np.unique(y)) == 2 and np.mean(y == y.max()) < RARE


def figures(predict, classes, X, y):
    """Return the score and the log loss on clean rows, and the score with one source wrong."""

    def score(probability):
        right = classes[probability.argmax(axis=1)] == y
        return 100 * (average_precision_score(y, probability[:, 1]) if is_rare(y) else right.mean())

    clean, rng = predict(X), np.random.default_rng(0)
    return score(clean), log_loss(y, classes, clean), np.mean([score(predict(one_wrong(X, rng))) for _ in range(3)])


def tables(data):
    rows, gaps, times = {}, [], np.zeros(2)
    for title, path in tables_in(data / "league").items():
        (X, y), test = read_table(path)
        fusion, taken = timed(cs.BayesFusion().fit, X, y)
        methods, boosting_time = baselines(X, y)
        theirs = np.array([figures(predict, fusion.classes_, *test) for predict in methods.values()])
        score, loss, wrong = figures(fusion.predict_proba, fusion.classes_, *test)
        augmented, _, augmented_wrong = figures(trained_on_failures(X, y), fusion.classes_, *test)
        rows[f"`{title}`"] = {
            **{name: f"{value:.1f}" for name, value in zip(methods, theirs[:, 0], strict=True)},
            "`BayesFusion`": f"{score:.1f}",
            "Log loss: best baseline, ours": f"{theirs[:, 1].min():.3f}, {loss:.3f}",
            "One wrong: best baseline, ours": f"{theirs[:, 2].max():.1f}, {wrong:.1f}",
            "Augmented LightGBM: clean, one wrong": f"{augmented:.1f}, {augmented_wrong:.1f}",
        }
        lead = np.nan if is_rare(y) else score - theirs[:, 0].max()
        gaps.append(
            (lead, loss / theirs[:, 1].min(), wrong - theirs[:, 2].max(), score - augmented, wrong - augmented_wrong)
        )
        times += taken, boosting_time
    lead, loss, wrong, *of_augmented = np.nanmean(gaps, axis=0)
    means = {
        "Points ahead, over the tables scored by accuracy": f"{lead:.2f}",
        "Log loss, as a ratio": f"{loss:.3f}",
        "Points ahead with one source wrong": f"{wrong:.1f}",
        "Points ahead of augmented LightGBM: clean, one wrong": "{:.1f}, {:.1f}".format(*of_augmented),
        "CPU time to fit all tables, as a ratio to boosting": f"{times[0] / times[1]:.1f}",
    }
    yield "league", table(rows, "Table")
    yield "league means", table({name: {"Against the best baseline": value} for name, value in means.items()}, "Mean")
