"""Deep SVDD on scikit-learn's digits. Each digit in turn is normal, and the other nine are anomalies."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import fastsvdd

pixels, digits = load_digits(return_X_y=True)
training = np.random.default_rng(0).random(len(digits)) < 0.7

about = fastsvdd.info()
print(f"fastsvdd {about['version']} on {about['threads']} threads with {about['instruction_set']}")
print("Means over the ten digits, with 5% false alarms asked for:\n")
print(f"{'objective':<16}{'AUC':>6}{'false alarms':>15}{'caught':>9}{'fit time':>11}")
for objective in ("one-class", "soft-boundary"):
    results = []
    for normal in range(10):
        model = fastsvdd.DeepSVDD(objective, standardize=False, random_state=0)  # Pixels share one scale.
        start = time.perf_counter()
        model.fit(pixels[training & (digits == normal)])
        seconds = time.perf_counter() - start
        test, anomalous = pixels[~training], digits[~training] != normal
        flagged = model.is_anomaly(test)
        auc = roc_auc_score(anomalous, model.anomaly_score(test))
        results.append((auc, flagged[~anomalous].mean(), flagged[anomalous].mean(), seconds))
    auc, false_alarms, caught, seconds = np.mean(results, axis=0)
    print(f"{objective:<16}{100 * auc:>6.1f}{false_alarms:>15.1%}{caught:>9.1%}{1000 * seconds:>8.0f} ms")
