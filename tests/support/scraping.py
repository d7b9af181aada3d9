"""Reading what `--metrics` serves."""

from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


def get(url):
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except HTTPError as answer:
        return answer.code, answer.read().decode()


def scrape(root):
    """Each of fedloom's samples, by its name and its labels' values."""
    families = text_string_to_metric_families(get(f"{root}/metrics")[1])
    samples = [sample for family in families if family.name.startswith("fedloom_") for sample in family.samples]
    return {(sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value for sample in samples}
