import csv
from collections import Counter
from pathlib import Path

from dagdispatch import Fail


def find(folder):
    if not (files := sorted(Path(folder).glob("*.csv"))):
        raise Fail(f"there is no .csv file in {folder}")
    return [str(file) for file in files]


def total(path):
    """Revenue by product, in cents."""
    revenue = Counter()
    with open(path, newline="", encoding="utf-8") as file:
        for line, row in enumerate(csv.DictReader(file), start=2):
            try:
                revenue[row["product"]] += int(row["units"]) * int(row["cents"])
            except (TypeError, ValueError):
                raise Fail(f"{path}:{line}: units and cents must be whole numbers") from None
    return dict(revenue)


def join(totals, path):
    revenue = sum(map(Counter, totals), Counter())
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("product", "cents"), *revenue.most_common()]
        )
    return {"files": len(totals), "cents": revenue.total()}
