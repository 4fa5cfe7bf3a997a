"""`twopfl run`."""

from argparse import Namespace, RawDescriptionHelpFormatter

from twopfl_flwr.cli.arguments import AddParser, path

_HELP = """\
settings (all are in docs/configuration.md):
  dataset=   digits, mnist, fashion-mnist, emnist, medmnist, cifar10, cifar100, svhn,
             files or sites
  dataset.root=, dataset.name=   where the data is; the EMNIST split or MedMNIST subset
  protocol=  poster, scarce, one-labelled, four-labelled, half-percent or all-partial
  protocol.clients=, protocol.labels=   how many clients; how many labels, or what share
  method=    2pfl, labels-only, ideal, fedavg, pl-fl, lpl-fl,
             fixmatch, rscfed, cbafed, sage or custom
  recipe=    tuned or poster
  model=     auto, pretrained, compact, small, wide, resnet18, timm, timm-frozen or custom
  engine=    local, simulation or deployment
  rounds=[10,7,5]  seed=  device=  out=  resume=true  init=

examples:
  twopfl run
  twopfl run dataset=mnist protocol=scarce protocol.labels=120
  twopfl run dataset=sites dataset.root=hospitals
  twopfl run -m method=2pfl,labels-only seed=0,1,2 out=runs/comparison
  twopfl run -m experiment=label-budget dataset=mnist out=runs/price
"""


def add_commands(add: AddParser) -> None:
    run = add(
        "run", help="train a federation", epilog=_HELP, formatter_class=RawDescriptionHelpFormatter
    )
    mode = run.add_mutually_exclusive_group()
    mode.add_argument("--from", dest="source", type=path, metavar="RUN", help="repeat that run")
    mode.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    run.add_argument("settings", nargs="*", metavar="key=value")
    run.set_defaults(command=_run)


def _run(arguments: Namespace) -> None:
    if arguments.multirun:
        from twopfl_flwr.engine.sweep import sweep

        sweep(arguments.settings)
        return

    from twopfl_flwr.config.compose import compose, repeat

    words = arguments.settings
    settings = repeat(arguments.source, words) if arguments.source else compose(words)

    from twopfl_flwr.engine.launch import dispatch

    dispatch(settings)
