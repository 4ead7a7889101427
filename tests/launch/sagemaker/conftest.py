import pytest
from support.sagemaker import sagemaker  # noqa: F401

from tuneyard.cli.main import run


@pytest.fixture
def launch(sagemaker, capsys):  # noqa: F811
    """Runs the command with a good role and bucket, unless told otherwise. Gives what it said."""

    def launch(*words, expect, **flags):
        good = {"role": sagemaker.role, "bucket": sagemaker.bucket}
        flags = flags if words[0] in ("follow", "stop", "--resume") else good | flags
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        code = run(["sagemaker", *map(str, words), *given])
        said = "".join(capsys.readouterr())
        assert code == expect, said
        return said

    return launch
