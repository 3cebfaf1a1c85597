"""What `sgdlimit run` shows."""

import io
import re
import shutil
import signal
import subprocess
import tempfile

import pytest

from sgdlimit import studies
from sgdlimit.config import canonical
from sgdlimit.execution.events import Sender
from sgdlimit.execution.terminal import Board, Terminal

from helpers import BIN, batches, run, running_in, wait_for, write_config

RATE = {"kind": "rate", "p": 2, "d": [32, 64], "gamma_eff": 1, "records": 5, "seeds": 8}
SWEEP = {"kind": "sweep", "d": 32, "gamma": 1, "records": 5, "seeds": 2}


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_job_has_a_bar_and_only_new_notices_are_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    study = studies.parse(SWEEP)
    (logs := tmp_path / "logs/s" / canonical.version(study)).mkdir(parents=True)
    Sender("plot", logs / "plot.jsonl").send("notice", text="an earlier run failed")
    board = Board(tmp_path, {"s": study}, screen := Screen())
    board.start()
    job = Sender("simulate", logs / "simulate-1of1.jsonl")
    job.send("started")
    job.send("notice", text="no progress for 30 s: [bold]2 jobs wait")
    wait_for(lambda: "s: running SGD" in screen.getvalue())
    job.send("progress", fraction=0.4)
    with (logs / "simulate-1of1.jsonl").open("a") as file:
        file.write('{"kind": "noti')
    wait_for(lambda: "40%" in screen.getvalue())
    board.stop()
    assert screen.getvalue().count("no progress for 30 s: [bold]2 jobs wait") == 1
    assert "earlier" not in screen.getvalue()


@pytest.mark.slow
def test_verdicts_come_in_order_and_the_log_goes_to_a_file_until_a_job_fails(tmp_path):
    write_config(tmp_path, {"z": RATE, "a": SWEEP})
    said = run([BIN / "sgdlimit", "run", "--cores", "1"], cwd=tmp_path).stdout
    assert re.match(r"z: running\nz, after 0:0.*\n.*\nz +exponent_d ", said), said
    assert said.index("exponent_d") < said.index("a, after")
    assert said.endswith("The report is results/report.html.\n")
    assert len(said.splitlines()) < 16
    assert "Finished jobid" in (tmp_path / "logs/snakemake.log").read_text()

    assert "z, already done" in run([BIN / "sgdlimit", "run"], cwd=tmp_path).stdout
    assert "Building DAG" in run([BIN / "sgdlimit", "run", "--show-log"], cwd=tmp_path).stdout

    write_config(tmp_path, {"a": SWEEP | {"d": 33}}, cache="config.yaml/cache")
    failed = run([BIN / "sgdlimit", "run"], cwd=tmp_path, check=False)
    assert failed.returncode
    assert "Error in rule" in failed.stdout

    write_config(tmp_path, {"a": SWEEP | {"nosie": 1}})
    (line,) = run([BIN / "sgdlimit", "run"], cwd=tmp_path, check=False).stdout.splitlines()
    assert "did you mean 'noise'?" in line


@pytest.mark.slow
def test_a_stopped_run_says_how_to_go_on(folder):
    work, options = folder(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([BIN / "sgdlimit", "run", "--cores", "1"], cwd=work, **options)
    wait_for(lambda: batches(work))
    process.send_signal(signal.SIGTERM)
    said, _ = process.communicate(timeout=60)
    assert process.returncode
    assert said.endswith("'sgdlimit resume' goes on from here.\n")
    wait_for(lambda: not running_in(work), seconds=30)


def test_a_failed_runs_output_is_shown_though_its_log_was_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screen = tmp_path / "screen"
    with screen.open("a") as stdout, screen.open("a") as stderr, tempfile.TemporaryFile() as early:
        monkeypatch.setattr("sys.stdout", stdout)
        monkeypatch.setattr("sys.stderr", stderr)
        terminal = Terminal(early)
        print("Building DAG", file=stderr)
        terminal.start()
        print("Error in rule", file=stdout)
        shutil.rmtree("logs")
        terminal.close(has_failed=True)
        monkeypatch.undo()
    assert screen.read_text() == "Building DAG\nError in rule\n"
