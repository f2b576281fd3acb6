import csv
from collections import Counter
from pathlib import Path

from dagdispatch import Fail, task


@task
def find(folder: str) -> list[str]:
    if not (files := sorted(Path(folder).glob("*.csv"))):
        raise Fail(f"there is no .csv file in {folder}")
    return [str(file) for file in files]


@task
def total(path: str) -> dict[str, int]:
    """Revenue by product, in cents."""
    revenue = Counter[str]()
    with open(path, newline="", encoding="utf-8") as file:
        for line, row in enumerate(csv.DictReader(file), start=2):
            try:
                revenue[row["product"]] += int(row["units"]) * int(row["cents"])
            except (TypeError, ValueError):
                raise Fail(f"{path}:{line}: units and cents must be whole numbers") from None
    return dict(revenue)


@task
def join(totals: list[dict[str, int]], path: str) -> dict[str, int]:
    revenue = sum(map(Counter[str], totals), Counter[str]())
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("product", "cents"), *revenue.most_common()]
        )
    return {"files": len(totals), "cents": revenue.total()}
