"""What can be asked of a run or a task as it is now."""

from dagdispatch.model.records import Header
from dagdispatch.model.seen import seen_of
from dagdispatch.model.states import CANCELLED, PAUSED, PENDING, SUCCESS
from dagdispatch.queries.mirror import Mirror
from dagdispatch.queries.views import TaskView, Why


def actions_for_run(header: Header, mirror: Mirror) -> dict[str, str]:
    """Each action that would do something, with what the request must carry as seen."""
    actions = []
    if not _is_stopping(header) and (header.state == CANCELLED or mirror.has_undone):
        actions.append("retry")
    if _is_stopping(header):
        actions += [] if header.forced else ["force"]
    elif header.ended is None:
        actions += "resume" if header.state == PAUSED else "pause", "cancel"
    return dict.fromkeys(actions, seen_of(header))


def actions_for_task(header: Header, view: TaskView, why: Why) -> dict[str, str]:
    seen = seen_of(header, view.state)
    if awaits_approval(view, why):
        return {"approve": seen, "reject": seen}
    return {"retry": seen} if view.state == SUCCESS and not _is_stopping(header) else {}


def awaits_approval(view: TaskView, why: Why) -> bool:
    ready = any(reason.kind == "external" for reason in why.reasons)
    return view.task.external and ready and view.state == PENDING


def _is_stopping(header: Header) -> bool:
    return bool(header.stopping) and header.ended is None
