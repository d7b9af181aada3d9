"""Print one site's share of the Wisconsin breast cancer data, which comes with scikit-learn: table.py SHARE SHARES."""

import csv
import sys

from sklearn.datasets import load_breast_cancer

share, shares = map(int, sys.argv[1:])
tumours = load_breast_cancer()
table = csv.writer(sys.stdout)
table.writerow([*tumours.feature_names, "diagnosis"])
for measurements, label in zip(tumours.data[share::shares], tumours.target[share::shares], strict=True):
    table.writerow([*measurements, tumours.target_names[label]])
