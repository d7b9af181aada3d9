"""What the master keeps of the privacy that clients spend at their sites, under DP-SGD."""

from fedloom.aggregation.work import Sum
from fedloom.dpsgd import spending
from fedloom.evaluation.history import Line
from fedloom.model.tensors import Tensors


class Budgets:
    """For a job in which the sites spend none."""

    hides_training_metrics = False

    def opening_line(self) -> dict[str, float]:
        """What to add to the metrics line of round 0."""
        return {}

    def note(self, total: Sum, state: Tensors, line: Line) -> None:
        """Put what a round's clients have spent into the server's state and the round's line."""

    def exhausted(self, state: Tensors) -> bool:
        """Whether some client could not pay for another round."""
        return False


class SiteBudgets(Budgets):
    hides_training_metrics = True

    def opening_line(self) -> dict[str, float]:
        return {"epsilon": 0.0}

    def note(self, total: Sum, state: Tensors, line: Line) -> None:
        line["epsilon"] = max((result.message.epsilon for result in total.results), default=0.0)
        line["budget_spent"] = any(result.message.budget_spent for result in total.results)
        spending.note(state, line)

    def exhausted(self, state: Tensors) -> bool:
        return spending.exhausted(state)
