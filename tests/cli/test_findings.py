"""`lit-layerstats findings`."""

import json
import math
from dataclasses import replace
from pathlib import Path

from click.testing import CliRunner

from lit_layerstats import Finding
from lit_layerstats.cli.main import main
from lit_layerstats.history.format import About
from lit_layerstats.history.writer import HistoryWriter
from tests.launch.commands import python

FINDING = Finding("nonfinite", 7, "layer_1", "act", math.nan, 0.0, "It divided 0 by 0.", "Add an epsilon.", rows=(5,))
IMPORTS = """
import sys
from lit_layerstats.cli.main import main
try:
    main(["findings", "run"])
finally:
    print("imported:", *sorted({"pandas", "torch"} & set(sys.modules)))
"""


def write_attempt(findings, **resume):
    writer = HistoryWriter("run", **resume)
    notes = {"eval_mode": "Dropout is off."}
    writer.describe(About(checks={"nonfinite": 0}, checks_that_ran=["nonfinite"], notes=notes, state="finished"))
    writer.add_findings(findings)
    writer.close()
    return writer


def findings(*arguments):
    result = CliRunner().invoke(main, ["findings", *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def test_findings_and_notes_are_printed_with_status_1_and_without_torch():
    write_attempt([FINDING])
    done = python("-c", IMPORTS)
    expected = (
        "step 7: [nonfinite] It divided 0 by 0. Add an epsilon.\nNote (eval_mode): Dropout is off.\n"
        "See `lit-layerstats explain nonfinite eval_mode`.\n1 finding.\n"
    )
    assert (done.returncode, done.stdout) == (1, f"{expected}imported:\n")


def test_the_json_is_strict():
    write_attempt([FINDING])
    status, printed = findings("run", "--json")
    contents = json.loads(printed)
    (finding,) = contents["findings"]
    assert (status, finding["value"], finding["rows"], list(contents["notes"])) == (1, "NaN", [5], ["eval_mode"])


def test_an_attempt_keeps_the_finding_that_a_resume_has_left_behind():
    first = write_attempt([FINDING])
    write_attempt([replace(FINDING, name="loss_spike", step=9)], resume_step=5, resume_attempt=0, run_id=first.run_id)
    stored = [json.loads(findings(run, "--json")[1])["findings"] for run in ("run", "run@0")]
    assert [[finding["name"] for finding in attempt] for attempt in stored] == [["loss_spike"], ["nonfinite"]]


def test_a_run_without_findings_has_status_0():
    write_attempt([FINDING])
    Path("run/findings-0000.jsonl").write_text("")
    status, printed = findings("run")
    assert (status, printed.splitlines()[-1]) == (0, "No findings from 1 check.")
    assert printed.startswith("Note (eval_mode): Dropout is off.\n")


def test_what_cannot_be_read_has_status_2():
    write_attempt([FINDING])
    assert [findings(path)[0] for path in ("absent", "run@4")] == [2, 2]
