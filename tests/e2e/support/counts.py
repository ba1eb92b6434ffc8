"""What a server counts."""

from prometheus_client.parser import text_string_to_metric_families


def metrics(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
