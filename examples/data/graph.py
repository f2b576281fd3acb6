from steps import find, join, total

from dagdispatch import graph


@graph
def sales(folder: str = "sales") -> None:
    totals = total.map(find(folder))  # One task for each file that `find` returns.
    join(totals, "out/revenue.csv")
