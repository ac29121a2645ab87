"""`gridgnn screen`."""

from gridgnn.cli.parser import Parser
from gridgnn.study import screen
from gridgnn.study.options import Options
from gridgnn.study.screening.streaming import RowFormat

# In Python these take objects too. Here they are text, which must not be read as YAML.
_SOURCES = {
    "outages": "n-1, n-1-branches, n-1-generators, n-1-buses, n-2, a label such as 'line 3', or a file.",
    "profiles": "A CSV or Excel file, or simbench for the year that a SimBench network carries.",
    "outage_areas": "Only what has a bus in these areas fails. Separate them by commas.",
    "monitor_areas": "Only branches and buses in these areas are checked.",
    "scheduler": "The address of a Dask cluster that runs the jobs.",
    "model": "A trained model or a baseline, whose answer is Newton's start.",
    "network": "The class of your own network or block, such as mine.MyNet, if the model is a checkpoint of one.",
}


def run(arguments: list[str]) -> None:
    parser = Parser(prog="gridgnn screen", description="Check the contingencies of a grid.")
    parser.add_argument("grid", type=str, help="A grid file, or a pandapower.networks name.")
    parser.add_argument("--out", type=str, default="screening", help="The folder for the results.")
    parser.add_argument("--rows", type=RowFormat, default="csv", help="How the rows per scenario are written.")
    for name, purpose in _SOURCES.items():
        parser.add_argument(f"--{name}", type=str | None, default=getattr(Options, name), help=purpose)
    parser.add_class_arguments(Options, skip={*_SOURCES, "executor"})
    options = parser.options(arguments)
    print(f"{screen(options.pop('grid'), **options)}\n\nReport: {options['out']}/report.html")
