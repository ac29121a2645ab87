"""`gridgnn evaluate`."""

from gridgnn.cli.parser import Parser, add_network_option
from gridgnn.evaluation import evaluate


def build_parser() -> Parser:
    parser = Parser(prog="gridgnn evaluate", description="Compare trained models and the baselines.")
    parser.add_argument("models", type=str, nargs="*", help="Checkpoints, run folders or shipped names.")
    parser.add_argument("--out", type=str, default="report", help="The report's folder.")
    add_network_option(parser)
    parser.add_function_arguments(evaluate, skip={"models", "out", "network"})
    return parser


def run(arguments: list[str]) -> None:
    options = build_parser().options(arguments)
    print(evaluate(options.pop("models") or [], **options), f"\nReport: {options['out']}/report.html")
