"""SVDDLoss in a training loop of your own: scikit-learn's threes are normal, and the other digits are not."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import fastsvdd

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
rows = torch.tensor(pixels / 16, dtype=torch.float32)
train, test, anomalous = rows[:1200][digits[:1200] == 3], rows[1200:], digits[1200:] != 3

network = fastsvdd.nn.mlp(64, (128, 32))  # Any module without bias terms or bounded activations.
loss = fastsvdd.nn.SVDDLoss("soft-boundary", nu=0.1)
loss.set_center(network(train))
optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-6)

for _ in range(50):
    for batch in train[torch.randperm(len(train))].split(64):
        optimizer.zero_grad()
        loss(network(batch)).backward()
        optimizer.step()

with torch.no_grad():
    loss.set_radius(network(train))  # From all rows, and not from the last batch.
    print(f"AUC: {roc_auc_score(anomalous, loss.anomaly_score(network(test))):.3f}")
