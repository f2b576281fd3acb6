"""Which view each task of a shipped run gets. Until some task writes a file, none of this runs."""

from dagdispatch.engine.context import Context
from dagdispatch.engine.nodes import Node
from dagdispatch.model.records import Notes
from dagdispatch.model.views import Layer, add_layer, joined


class Views:
    def __init__(self, context: Context, run: str) -> None:
        self._context = context
        self._run = run
        self.used = False
        self._last_holders: dict[str, tuple[int, str]] = {}
        """The turn and the view of the last task that held each mutex."""
        self._to_drop: list[str] = []

    def forget(self) -> None:
        """Forget who last held each mutex. Call it before every finished task is passed on
        again."""
        self._last_holders = {}

    def for_attempt(self, node: Node, dropped: str) -> str:
        """What an attempt that starts now sees."""
        held = (self._last_holders.get(name, (0, ""))[1] for name in node.policy.demand.mutexes)
        return joined((self._inherited(node), dropped, *held), self._new)

    def after_attempt(self, node: Node, notes: Notes, failed: bool) -> Notes:
        """The notes of a task that ends with an attempt, which saw `notes.view`.

        One that failed and wrote nothing, as for a conflict, takes no turn on its mutexes.
        """
        if notes.changes:
            layer = Layer(notes.view, node.id, notes.changes)
            notes = notes._replace(view=add_layer(layer, self._new))
        mutexes = node.policy.demand.mutexes
        if notes.view and mutexes and (notes.changes or not failed):
            last = max(self._last_holders.get(name, (0, ""))[0] for name in mutexes)
            notes = notes._replace(turn=last + 1)
        return notes

    def without_attempt(self, node: Node, notes: Notes) -> Notes:
        """The notes of a task that no worker ran. It passes on what it and its members saw."""
        views = [self._inherited(node)]
        if group := node.members:
            views += *group.views, *(final.notes.view for final in group.finals)
        return notes._replace(view=joined(views, self._new))

    def pass_on(self, node: Node) -> None:
        """Give a finished task's view to its consumers, its group and its mutexes' next holders."""
        self.used, view, turn = True, node.notes.view, node.notes.turn
        for consumer in node.dependents:
            consumer.views = consumer.views or set()
            consumer.views.add(view)
        group = node.group
        if (group.owner or group.finals) and not node.policy.task.finally_:
            group.views.add(view)
        for name in node.policy.demand.mutexes if turn else ():
            self._last_holders[name] = max(self._last_holders.get(name, (0, "")), (turn, view))

    def discard(self, node: Node) -> None:
        """Have a task's changes dropped, also for later holders of its mutexes that saw them."""
        if node.notes.changes:
            self._to_drop.append(node.notes.view)

    def dropping(self, dropped: str) -> str:
        """The run's new `Header.dropped`."""
        drops, self._to_drop = tuple(self._to_drop), []
        return add_layer(Layer(dropped, drops=drops), self._new) if drops else dropped

    @property
    def _new(self) -> dict[str, Layer]:
        return self._context.changes_of(self._run).layers

    def _inherited(self, node: Node) -> str:
        """The view from its dependencies and its groups'; for a `finally` task, from all others."""
        views: list[str] = []
        for each in node.lineage():
            views += self._collapsed(each.views or set())
            if each.policy.task.finally_:
                views += self._collapsed(each.group.views)
        return joined(views, self._new)

    def _collapsed(self, views: set[str]) -> set[str]:
        """Replace these views by their join, so that a fan-out after a fan-in joins them once."""
        if len(views) > 1:
            one = joined(views, self._new)
            views.clear()
            views.add(one)
        return views
