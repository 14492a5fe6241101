"""From a long table of several hosts, as Prometheus exports it, to a live pager."""

import numpy as np
import pandas as pd

import fastsvdd

# Three days of three hosts, with a row for each time, host and metric. Near the end, one host's CPU is pinned.
times = pd.date_range("2025-01-06", periods=3 * 1440, freq="min")
export = pd.MultiIndex.from_product([times, ["web1", "web2", "db"], ["cpu", "latency"]])
export = export.to_frame(index=False, name=["timestamp", "host", "metric"])
daily = np.sin(2 * np.pi * (export.timestamp - times[0]) / pd.Timedelta(days=1))
export["value"] = export.metric.map({"cpu": 20, "latency": 80}) * (1 + 0.3 * daily)
export["value"] += np.random.default_rng(0).normal(0, 2, len(export))
is_pinned = export.timestamp.between("2025-01-08 20:00", "2025-01-08 20:30") & (export.host == "web2")
export.loc[is_pinned & (export.metric == "cpu"), "value"] = 99

healthy, live = export[export.timestamp < "2025-01-08 18:00"], export[export.timestamp >= "2025-01-08 18:00"]
fastsvdd.SeriesDetector(by="host", channel="metric").fit(healthy).save("pager.svdd")

watch, pages = fastsvdd.load_model("pager.svdd").watch(), []
for now, scrape in live.groupby("timestamp"):
    for incident in watch.update(scrape) + watch.tick(now):
        print(now, incident.series, incident.kind, *incident.channels, incident.ending or "opened", incident.value)
        pages.append((incident.series, incident.ending))
assert pages == [("web2", None), ("web2", "recovered")]
