"""FastSVDD on sentence embeddings and on a table of words, beside nearest neighbours.

Its constants were chosen without every second test row, and on other draws of 38 intents.
"""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer

import fastsvdd
from benchmarks.support.peers import Neighbours
from benchmarks.support.results import FOLDER
from benchmarks.support.tables import SEEDS, data_path
from benchmarks.test_nearest_distance import index_of
from fastsvdd.core.calibration import auc

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = ("train", "test", "out_of_scope")


@cache
def clinc():
    """The texts of the three parts, and the intents of the first two."""
    train, test, out_of_scope = map(json.loads(data_path("text/clinc150.json").read_text()).get, PARTS)
    texts, intents = ([[row[at] for row in part] for part in (train, test)] for at in (0, 1))
    return [*texts, out_of_scope], intents


def embedded(texts):
    transformers = pytest.importorskip("transformers")
    tokenizer, encoder = (
        kind.from_pretrained(ENCODER) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    for start in range(0, len(texts), 64):
        tokens = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt")
        with torch.no_grad():
            sums = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        yield torch.nn.functional.normalize(sums).numpy()


def sentences(seed=0):
    """Training rows, normal test rows and anomalies. The embeddings are kept in results/."""
    texts, path = clinc()[0], FOLDER / "clinc150.npz"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        np.savez(path, **{name: np.concatenate([*embedded(part)]) for name, part in zip(PARTS, texts, strict=True)})
    with np.load(path) as parts:
        return [parts[name] for name in PARTS]


def words(seed=0):
    vectorizer = CountVectorizer(max_features=1500, binary=True, dtype=np.float32).fit(clinc()[0][0])
    return [vectorizer.transform(part).toarray() for part in clinc()[0]]


def of_38_intents(rows, seed):
    (train, test, _), intents = rows(), clinc()[1]
    chosen = np.random.default_rng(seed).permutation(np.unique(intents[0]))[:38]
    in_train, in_test = (np.isin(part, chosen) for part in intents)
    return train[in_train], test[in_test], test[~in_test]


def newsgroups(seed):
    with np.load(data_path("text/20news_bert.npz")) as table:
        return *np.split(table["X"][table["y"] == 0], [300]), table["X"][table["y"] == 1]


TASKS = {  # Each has the least AUC, or else is to come within 1 of the neighbours.
    "CLINC150": (sentences, 96),
    "38 of its intents": (partial(of_38_intents, sentences), 93),
    "20 Newsgroups": (newsgroups, 76),
    "CLINC150 as 1,500 words": (words, None),
    "38 intents as 1,500 words": (partial(of_38_intents, words), None),
}


@pytest.mark.long
@pytest.mark.parametrize("name", TASKS)
def test_accuracy(compare, name):
    task, least = TASKS[name]

    def study():
        for seed in SEEDS:
            train, normal, anomalies = task(seed)
            models = fastsvdd.FastSVDD(random_state=seed).fit(train), Neighbours().fit(train)
            scores = [(model.anomaly_score(normal), model.anomaly_score(anomalies)) for model in models]
            aucs = [auc(low[rows], high[rows]) for rows in (np.s_[:], np.s_[1::2]) for low, high in scores]
            yield *aucs, (scores[0][0] > models[0].threshold_).mean()

    ours, theirs, unseen, unseen_theirs, rate = 100 * np.mean(compare.once(lambda: list(study())), axis=0)
    target, met = (str(least), ours >= least) if least else ("within 1", ours >= theirs - 1)
    note = f"{unseen:.1f} and {unseen_theirs:.1f} on the rows set aside; {rate:.1f}% false alarms for 5%"
    compare.figure(
        f"AUC on {name}, FastSVDD", f"{ours:.1f}", target, met, "5 nearest neighbours", f"{theirs:.1f}", note
    )


@pytest.mark.long
def test_scoring_beside_faiss(compare):
    train, *others = sentences()
    rows, model = np.concatenate(others), fastsvdd.FastSVDD(random_state=0).fit(train)
    peers = {"faiss's exact neighbour": partial(index_of(train).search, rows, 1)}
    compare.speed("FastSVDD scoring, 5,500 sentences after 7,500", partial(model.anomaly_score, rows), peers, 10)
