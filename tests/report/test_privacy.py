"""What a page says of where its runs lie, and of their batches."""

import json
from pathlib import Path

import fsspec
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from lit_layerstats import LayerStatsWarning, make_report
from lit_layerstats.cli.main import main
from tests.checks.loops import trained
from tests.history.samples import write
from tests.report.reading import contents_of


def names_of(*runs):
    return [run["name"] for run in contents_of(make_report(*runs).html)["runs"]]


def test_no_note_or_verdict_has_a_folder_above_the_runs(tmp_path):
    write("alice/a", [0, 1])
    write("alice/b", [500])
    Path("alice/a/about-0000.json").write_text("{")
    with pytest.warns(LayerStatsWarning, match="alice/a/about-0000.json"):
        html = make_report(tmp_path / "alice").html
    assert "skipped a/about-0000.json" in html
    assert "a sampled 2 steps from 0 to 1" in html
    assert "alice" not in html
    assert tmp_path.name not in html


def test_a_name_has_the_last_folders_and_never_the_users_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    for folder in ("alice/layerstats/x1", "alice/logs/version_3/layerstats/x2", "scratch/alice/run"):
        write(folder, [0])
    assert names_of("alice/layerstats") == ["~"]
    assert names_of("alice/logs") == ["logs/version_3"]
    assert names_of("scratch") == ["run"]
    assert names_of("scratch", "alice/layerstats") == ["run", "~"]


class Vault(MemoryFileSystem):
    """A store in this process whose URLs have a user, a host and a query."""

    protocol = "vault"
    store = {}  # noqa: RUF012  fsspec shares it between instances.
    pseudo_dirs = [""]  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        if "://" in path:
            path = path.partition("://")[2].partition("/")[2].partition("?")[0]
        return super()._strip_protocol(path)


def test_no_credential_or_host_is_in_a_page_and_no_credential_in_a_message():
    fsspec.register_implementation("vault", Vault, clobber=True)
    a, b, late = (f"vault://alice:hunter2@storage.test/runs/{name}?sig=s3cr3t" for name in ("a", "b", "late"))
    write(a, range(4), findings=[3])
    write(a, [2], resume_step=2, resume_attempt=0)
    write(b, range(4), rms=2)
    write(late, [500])
    pages = [make_report(a), make_report(a.partition("?")[0] + "@0"), make_report(a, b, late)]
    assert [contents_of(page.html)["title"] for page in pages] == ["a", "a@0", "3 runs"]
    shown = "".join(page.html + repr(page) for page in pages)
    assert "storage.test" not in shown
    for arguments in ([a, b], [a, b, "--json"], [a, late], [a, f"{b}@9"], [a, b.replace("/b?", "/none?")]):
        result = CliRunner().invoke(main, ["compare", *arguments], catch_exceptions=False)
        assert result.output
        shown += result.output
    assert [word for word in ("alice", "hunter2", "s3cr3t") if word in shown] == []


def test_of_a_cells_error_only_the_class_is_in_the_page():
    folder = Path("outputs/t/novel/run-0/1-shot/shuffle_seed-0")
    folder.mkdir(parents=True)
    (folder / "failure.json").write_text(json.dumps({"error": "OSError: no /home/alice/x.csv with key: hunter2"}))
    notes = contents_of(make_report("outputs").html)["notes"]
    assert notes == ["t/novel/run-0/1-shot/shuffle_seed-0: failed: OSError"]


@pytest.mark.filterwarnings("ignore:lit_layerstats")
def test_no_input_or_target_of_a_batch_is_in_the_picture_of_its_finding():
    inputs = torch.rand(32, 6)
    targets = torch.rand(32, 1) + 2
    targets[:2] = -9999
    net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1))
    watcher = trained(net, F.mse_loss, [(inputs, targets)] * 2, "bad_targets", history=True, dirpath="run")
    (finding,) = watcher.findings
    assert finding.chart.evidence.rows == (("value", (0, 30, 0, 2)),)
    shown = json.dumps(contents_of(make_report("run").html)["runs"][0]["findings"])
    stored = Path("run/findings.jsonl").read_text()
    # The one exception is the bound of the other targets, which the message gives and `reference` holds.
    values = [*inputs.flatten().tolist(), *targets[2:].flatten().sort().values[:-1].tolist()]
    assert [value for value in values if str(value)[:7] in shown + stored] == []
