import logging

from k3rl.tracking import Point, Tracker, TrackingConfig


def test_a_broken_store_warns_once_and_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://user:secret@store")
    with caplog.at_level(logging.WARNING, "k3rl.tracking"):
        tracker = Tracker(tmp_path, TrackingConfig(), {})
        tracker.log("sft", [Point("loss", 1.0, step, 0.0) for step in range(2500)])
        tracker.close()
    assert caplog.text.count("MLflow failed") == 1 and "secret" not in caplog.text
