"""Model selection, `--report`, progress bars, and the answers that need no torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gridgnn.cli import option_index
from gridgnn.cli.configuration import ConfiguredCLI
from tests.conftest import ROOT, TINY_REFINER, cli, error_of, python

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
REFINER_CHECKPOINT = ROOT / "checkpoints/general.ckpt"
CONFIGS = {
    "pretrained.yaml": {"model": {"init_args": {"pretrained": "general", "tail": 0.25}}},
    "dotted.yaml": {"model.pretrained": "rational-general"},
    "refiner.yaml": {"model": "RefinerGNN"},
    "model.yaml": {"class_path": "RefinerGNN"},
    "sweeps.yaml": {"model": {"init_args": {"sweeps": 3}}},
    "no_checkpoint.yaml": {"ckpt_path": None},
    "checkpoint.yaml": {"ckpt_path": str(REFINER_CHECKPOINT), "model": {"init_args": {"tail": 0.25}}},
}


@pytest.fixture(autouse=True)
def _write_configs(_seeded):
    for name, content in CONFIGS.items():
        Path(name).write_text(yaml.safe_dump(content))


@pytest.fixture
def index():
    stored_index = json.loads(option_index.INDEX_PATH.read_bytes())
    if stored_index["fingerprint"]["versions"] != option_index.get_library_versions():
        pytest.skip("option_index.json is for other library versions")
    return stored_index


def parse_model_name(command_line):
    command, *arguments = command_line.split()
    option_index.handle_from_index(command, arguments)
    return type(ConfiguredCLI(command, arguments).model).__name__


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("fit", "ConsensusGNN"),
        ("fit --model.tail 0.25 --model.pretrained general", "RefinerGNN"),
        ("fit --model.init_args.pretrained=rational-general", "RationalGNN"),
        ("fit --config pretrained.yaml", "RefinerGNN"),
        ("fit --config dotted.yaml --model.pretrained general", "RefinerGNN"),
        ("fit --model.pretrained general -c dotted.yaml", "RationalGNN"),
        ("fit --model.pretrained general --model.pretrained null", "ConsensusGNN"),
        ("test --config checkpoint.yaml", "RefinerGNN"),
        ("test --ckpt_path rational-general --config no_checkpoint.yaml --model.passes 2", "RationalGNN"),
        ("test --ckpt general --model.tail 0.25", "RefinerGNN"),
        ("fit --model.sweeps 3 --conf refiner.yaml", "RefinerGNN"),
        ("fit --model model.yaml --model.sweeps 3", "RefinerGNN"),
        ('fit --model {"class_path":"RefinerGNN"} --model.sweeps 3', "RefinerGNN"),
        ("fit --model:discard RefinerGNN --model.sweeps 3", "RefinerGNN"),
        ("fit --trainer.max_epoch 3 --seed 1", "ConsensusGNN"),
        ("fit --trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor val/loss", "ConsensusGNN"),
        ("fit --optimizer SGD --optimizer.lr 0.1 --trainer.max_time.seconds 5", "ConsensusGNN"),
        ("fit --model tests.own_networks.MagnitudesOnly --model.power 2", "MagnitudesOnly"),
    ],
)
def test_valid_options_select_model(command_line, expected):
    assert parse_model_name(command_line) == expected


@pytest.mark.parametrize("is_index_current", [True, False])
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("fit --data.gird case14", "Unknown option --data.gird. Did you mean --data.grid?"),
        ("test --trainer.max_epohcs=3", "Did you mean --trainer.max_epochs?"),
        ("fit --trainer.compile_step true", "Did you mean --model.compile_step?"),
        ("fit --modle X", "Did you mean --model?"),
        ("fit --max_epochs 3", "Did you mean --trainer.max_epochs?"),
        ("fit --traner.devices 3", "Did you mean --trainer.devices?"),
        ("fit --config refiner.yaml --model.sweps 3", "RefinerGNN has no option --model.sweps. Did you mean"),
        ("fit --model.layer 3", "Did you mean --model.layers?"),
        ("fit --model.sweeps 3", "Add --model RefinerGNN."),
        ("fit --config sweeps.yaml", "Add --model RefinerGNN."),
        ("evaluate --sampels 3", "Did you mean --samples?"),
    ],
)
def test_unknown_option_error_names_remedy(command_line, expected, is_index_current, monkeypatch):
    if not is_index_current:
        monkeypatch.setattr(option_index, "compute_fingerprint", dict)
    assert expected in error_of(*command_line.split())


def test_screen_and_generate_suggest_closest_option():
    assert "Did you mean --max_loading_percent?" in error_of("screen", "case14", "--max-loding-percent", 90)
    assert "Did you mean --grid?" in error_of("generate", "--gird", "case14")


def test_explicit_model_in_config_overrides_pretrained():
    message = error_of("fit", "--config", "refiner.yaml", "--model.pretrained", "rational-general")
    assert "holds a RationalGNN, not a RefinerGNN" in message


def test_index_is_current(index):
    script = "import json, gridgnn.cli.option_index as module; print(json.dumps(module.build_index()))"
    built = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert json.loads(built.stdout) == index, "Run python -m gridgnn.cli.option_index"


def test_index_is_ignored_with_other_library_version(index, monkeypatch):
    arguments = ["--trainer.option_of_next_release", "1"]
    with pytest.raises(Exception, match="Unknown option"):
        option_index.handle_from_index("fit", arguments)
    monkeypatch.setattr(option_index, "version", lambda _: "99.0.0")
    assert option_index.handle_from_index("fit", arguments) is None


def test_help_and_unknown_options_do_not_import_torch(index):
    script = """
import sys
from gridgnn.cli import main
commands = [f"{name} --help" for name in ("fit", "validate", "test", "predict", "evaluate", "screen", "generate")]
for command_line in [*commands, "fit --data.gird case14", "fit --model.sweeps 3", "evaluate --sampels 3"]:
    try:
        main(command_line.split())
    except SystemExit as stop:
        print(stop.code)
print("torch imported:", "torch" in sys.modules)
"""
    output = python("-c", script)
    assert output.count("usage: gridgnn") == 7
    assert output.count("\nerror: ") == 3
    assert "torch imported: False" in output


def test_report_false_ends_after_test(capsys):
    cli("fit", *TINY_REFINER, "--trainer.max_steps", 1, "--report", "false")
    output = capsys.readouterr().out
    assert "mismatch_mva" in output
    assert output.endswith(f"Run folder: {Path('runs/run_1')}\n")
    assert not Path("runs/run_1/metrics.json").exists()
    cli("test", "--config", "runs/run_1/config.yaml", "--ckpt_path", "runs")
    assert "mismatch_mva" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("is_terminal", "options", "has_trainer_bar"),
    [(False, [], False), (False, ["--trainer.enable_progress_bar", "true"], True), (True, [], True)],
)
def test_progress_bars_need_terminal(is_terminal, options, has_trainer_bar, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GRIDGNN_CACHE", str(tmp_path / "cache"))
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    cli(
        "fit", "--model", "RefinerGNN", "--data.grid", "case9", "--data.samples", 20, "--trainer.max_steps", 1, *options
    )
    output = capsys.readouterr()
    assert ("Epoch 0" in output.out) == has_trainer_bar
    assert ("Solving case9" in output.err) == is_terminal
    assert ("Evaluating on case9" in output.err) == is_terminal
