"""Show a model's inputs and outputs, and the precision and scales of each layer.

examples:
  relayq inspect model.rq
  relayq inspect model.rq --dump-graph model.dot && dot -Tsvg model.dot -o model.svg
"""

import argparse

import relayq
from relayq.cli import models
from relayq.cli.destinations import check_outputs
from relayq.cli.output import Result
from relayq.cli.summary import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dump-graph", metavar="FILE.dot", help="write the graph for Graphviz")
    models.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    check_outputs([args.dump_graph], [args.model])
    mod = models.load(args)
    if args.dump_graph:
        relayq.export.to_dot(mod, args.dump_graph)
    return summarize(mod)
