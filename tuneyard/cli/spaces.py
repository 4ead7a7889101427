"""The `spaces` command."""

from tuneyard.console.terminal import Terminal
from tuneyard.params import show
from tuneyard.plan import hyperparameters
from tuneyard.plan.catalog import find_space, is_built_in, space_names


def print_spaces(only: str | None) -> None:
    terminal = Terminal()
    for name in [only] if only else space_names():
        found = find_space(name)
        trainable, title = found.trainable, (found.description or "").partition("\n")[0]
        terminal.say(f"{found.name}: {title}", "bold")
        params = hyperparameters.declared(found.space, trainable)
        usual = hyperparameters.defaults(found.space, trainable, params)
        for param, domain in params.items():
            default = f" (first: {show(usual[param])})" if param in usual else ""
            terminal.say(f"  --{param} {domain}{default}")
        for param, value in trainable._settings.DEFAULTS.items() if is_built_in(trainable) else ():
            if param not in params:
                suited = param in trainable._suited
                terminal.say(
                    f"  --{param} {'a range that suits the model' if suited else show(value)}"
                )
        terminal.say(
            "  " + " ".join(f"--{k} {v}" for k, v in found.space.flags.items()) + "\n", "dim"
        )
