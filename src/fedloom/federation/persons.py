"""Who decides what a person is. The site must, since the master could name any column.

With a column that is no id, no person is protected. A single row then costs about twice the ε, since it can turn its
group's clipped gradient round. And the number of groups is public, which counts the column's values with no noise.
"""

from fedloom import tasks
from fedloom.config.job import Job
from fedloom.config.protections import counts_persons
from fedloom.datasets.table import column_key


def column_of(job: Job) -> str:
    """The column by which a built-in task groups its rows, if it has one."""
    column = job.task.options.get("person") if job.task.name in tasks.BUILT_IN else None
    return "" if column is None else str(column)


def why_refused(job: Job, wanted: str) -> str:
    """Empty if the job protects the persons in the column `wanted`. A job's own code is trusted to find them."""
    if not counts_persons(job):
        return "the site protects persons. Set privacy.unit: person."
    if job.task.name in tasks.BUILT_IN and column_key(column_of(job)) != column_key(wanted):
        return f"the site's persons are in the column {wanted!r:.80}. Set task.person to it."
    return ""


def why_sizes_would_tell(job: Job) -> str:
    """Empty unless a job that counts rows keeps those with one value together, in a client or in validation."""
    if not column_of(job) or counts_persons(job):
        return ""
    return "by task.person, a size would count the rows with one value. Remove it, or set privacy.unit: person."


def why_approval_is_needed(job: Job) -> str:
    """For a site that demands privacy, and names no column itself."""
    if not column_of(job):
        return ""
    return (
        "policy.person: the site has not said which column has its persons' ids, and the master learns how many values "
        "task.person has. A person at the site must approve this job."
    )


def limit_of(job: Job) -> str:
    """For `site show`, of a job with DP-SGD."""
    if not counts_persons(job):
        return "The noise protects single examples. A person with several has less protection."
    column = column_of(job)
    who = f"all rows with one value in the column {column!r}" if column else "whatever the task's person() says"
    return f"A person is {who}. If that is no id, no person is protected. The number of persons has no noise."
