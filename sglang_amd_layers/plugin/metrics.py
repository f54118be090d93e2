"""The call counts, on SGLang's Prometheus endpoint. A thread copies them there, so that no step of the model does."""

import threading
import time
from collections import defaultdict
from typing import Any

from ..ops import all_ops
from ..routing.op import findings

_SECONDS_APART = 2


class _Exporter:
    def __init__(self, labels: dict[str, Any]) -> None:
        # On import it looks for the folder that the server's processes share, which SGLang has named only by now.
        from prometheus_client import Counter, Gauge

        self.by_op = {name: value for name, value in labels.items() if name not in ("op", "route")}
        by_route = [*self.by_op, "op", "route"]
        self.calls = Counter("sglang:amd_layers_calls", "Calls of an op. One in a graph counts at capture.", by_route)
        self.fallbacks = Counter(
            "sglang:amd_layers_fallbacks", "Calls on a route that was not in the start-up table.", [*self.by_op, "op"]
        )
        disabled = Gauge(
            "sglang:amd_layers_barred", "1 for a route that a check keeps out.", by_route, multiprocess_mode="max"
        )
        for op, libraries in findings().disabled.items():
            for library in libraries:
                disabled.labels(**self.by_op, op=op, route=library).set(1)
        self.exported: dict[tuple[str, str], int] = defaultdict(int)

    def update(self) -> None:
        for op in all_ops().values():
            # A copy, since the model's thread may add to it.
            for route, count in op.counts.copy().items():
                if new_calls := count.calls - self.exported[op.name, route]:
                    self.exported[op.name, route] += new_calls
                    self.calls.labels(**self.by_op, op=op.name, route=route).inc(new_calls)
                    # Also by 0, so that an alert has a series to watch before the first fallback.
                    self.fallbacks.labels(**self.by_op, op=op.name).inc(0 if op.is_planned(route) else new_calls)

    def run(self) -> None:
        while True:
            self.update()
            time.sleep(_SECONDS_APART)


def export(result: None, scheduler: Any) -> None:
    """Follows `Scheduler.init_metrics_reporter`. It has a collector only under --enable-metrics."""
    if collector := scheduler.metrics_collector:
        threading.Thread(target=_Exporter(collector.labels).run, name="amd-layers-metrics", daemon=True).start()
