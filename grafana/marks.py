"""The mark that every dashboard draws where a model's setup changed."""

from grafana_foundation_sdk.builders import dashboard

from .panels import DATA_SOURCE
from .promql import series

MEMORY = "7d"  # after a longer stop, the setup from before it is not known
SHORTEST_STEP = "15s"


def setup_changes() -> str:
    """The setups that have just appeared, and are not what ran last, however long ago that was.

    Asking only whether a setup is new would mark a restart after a long stop, or else miss a rollback.
    """
    info = series("setup_info")
    appeared = f"last_over_time({info}[$__interval]) unless {info} offset $__interval"
    # After abs, a sample has the time of the minute and not of its scrape, so concurrent servers tie.
    last_seen = f"last_over_time(timestamp(abs({info}))[{MEMORY}:1m] offset $__interval)"
    last_here = f"topk by (job, instance, model) (1, {last_seen})"
    # A replica or a pod comes back under another name, so it is compared with the rest of its job.
    last_in_job = f"{last_seen} == on (job, model) group_left () max by (job, model) ({last_seen})"
    changed = (
        f"(({appeared}) unless ({last_here}) unless on (job, model, setup) ({last_in_job}))"
        f" and on (job, model) {last_seen}"
    )
    return f"max without (instance) ({changed})"


def setup_marks() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Changes of setup")
        .datasource(DATA_SOURCE)
        .enable(True)
        .icon_color("purple")
        .expr(setup_changes())
        .step(SHORTEST_STEP)
        .title_format("{{model}} has a new setup, {{setup}}")
        .text_format("Version {{version}}, {{weights}} weights, {{device}}, {{threads}} threads")
    )
