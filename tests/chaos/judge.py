"""Judges from the marks alone. It never asks the server."""


def judge(marks, needs, succeeded):
    """`needs` gives each run's tasks with their dependencies. Returns what went wrong."""
    faults, ended, fences = [], set(), {}
    for word, text in marks:
        run, task, *rest = text.split()
        if word == "start":
            faults += [
                f"early start: {run} {task} before {need} had ended"
                for need in needs.get(run, {}).get(task, ())
                if (run, need) not in ended
            ]
        elif word == "end":
            ended.add((run, task))
        elif word == "overlap":
            faults.append(f"overlap on a mutex: {run} {task} found {rest[0]} held")
        elif word == "exceeded":
            faults.append(f"exceeded cap: {run} {task} found no room in {rest[0]}")
        elif word == "fence":
            mutex, fence = rest[0], int(rest[1])
            if fence <= fences.get(mutex, 0):
                faults.append(f"fence did not rise: {run} {task} on {mutex}")
            fences[mutex] = fence
    return faults + [
        f"lost task: {run} succeeded, and {task} never ended"
        for run in succeeded
        for task in needs[run]
        if (run, task) not in ended
    ]
