import json
import logging

from k3rl.tracking import Point, Tracker, TrackingConfig


def test_a_broken_store_warns_once_and_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://user:secret@store")
    with caplog.at_level(logging.WARNING, "k3rl.tracking"):
        tracker = Tracker(tmp_path, TrackingConfig(), {})
        tracker.log("sft", [Point("loss", 1.0, step, 0.0) for step in range(2500)])
        tracker.close()
    assert caplog.text.count("MLflow failed") == 1 and "secret" not in caplog.text


def test_runs_that_were_made_but_not_recorded_before_a_kill_are_found_again(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    recorded, state = [], tmp_path / "mlflow.json"
    for _ in range(2):
        tracker = Tracker(tmp_path, TrackingConfig(), {"seed": 0})
        tracker.set_status("sft", "RUNNING")
        tracker.close(600)
        recorded.append(json.loads(state.read_text()))
        state.write_text(json.dumps(recorded[0] | {"runs": {}}))
    assert recorded[0] == recorded[1] and set(recorded[0]["runs"]) == {"", "sft"}
