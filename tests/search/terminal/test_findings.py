from harness.scripted_sweeps import run_toy_search
from search.outputs.report import write_report
from search.sweep.directory import read_manifest
from search.terminal.findings import print_findings


def test_race_prints_findings_and_report_truncates_paths(tmp_path, capsys):
    sets = "sampler=grid", "params.x=[0, 0.3, 1]", "baseline.x=0", "seeds=3"
    trials = run_toy_search(
        tmp_path, *sets, 'params.epoch_log=["/private/a/w.pt", "/private/b/w.pt"]', "budget=24"
    )
    print_findings(tmp_path, read_manifest(tmp_path), trials)
    assert "x = 0.3 gains +0.09" in capsys.readouterr().out
    page = write_report(tmp_path, read_manifest(tmp_path), trials).read_text()
    assert "epoch_log=…/a/w.pt" in page and "private" not in page and "includes a race" in page
