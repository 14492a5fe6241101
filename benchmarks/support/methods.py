"""Every method that the studies compare, as a function of a seed and any further settings."""

from sklearn import svm
from sklearn.ensemble import IsolationForest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import SGDOneClassSVM
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline

import fastsvdd
from benchmarks.support.peers import Neighbours, PyodDeepSVDD, ScikitLearn


def ours(kind, **fixed):
    return lambda seed, **settings: kind(random_state=seed, **fixed | settings)


def approximate_svm(seed):
    features = Nystroem(n_components=300, random_state=seed)
    return ScikitLearn(make_pipeline(features, SGDOneClassSVM(nu=0.1, random_state=seed)))


OURS = {
    "FastSVDD": ours(fastsvdd.FastSVDD),
    "DeepSVDD": ours(fastsvdd.DeepSVDD),
    "DeepSVDD, soft boundary": ours(fastsvdd.DeepSVDD, objective="soft-boundary"),
    "KernelSVDD": ours(fastsvdd.KernelSVDD),
    "OneClassSVM": ours(fastsvdd.OneClassSVM, nu=0.1),
    "KernelDensity": ours(fastsvdd.KernelDensity),
}
METHODS = {
    **OURS,
    "DeepSVDD, 64-32": ours(fastsvdd.DeepSVDD, layers=(64, 32)),
    "DeepSVDD, default steps": OURS["DeepSVDD"],
    "cvxpy": ours(fastsvdd.OneClassSVM, nu=0.1, solver="cvxpy"),
    "scikit-learn OneClassSVM": lambda seed: ScikitLearn(svm.OneClassSVM(nu=0.1, cache_size=4000)),
    "5 nearest neighbours": lambda seed: Neighbours("auto"),
    "Isolation forest": lambda seed: ScikitLearn(IsolationForest(random_state=seed)),
    "LOF": lambda seed: ScikitLearn(LocalOutlierFactor(novelty=True, n_jobs=-1)),
    "SGDOneClassSVM, Nyström": approximate_svm,
    "PyOD DeepSVDD": lambda seed, epochs=None: PyodDeepSVDD(epochs, seed),
}
