"""A job from the form, with typed keys, against a SageMaker on loopback."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.app import press, serving, state, visit
from support.browser import browser_page
from support.sagemaker import sagemaker  # noqa: F401


@pytest.mark.slow
def test_a_job_is_started_followed_and_stopped_with_typed_keys(sagemaker, tmp_path):  # noqa: F811
    keyless = {n: v for n, v in os.environ.items() if "ACCESS_KEY" not in n}
    with browser_page() as page, serving(tmp_path, "--mlflow", "off", env=keyless) as app:
        job = {"role": sagemaker.role, "bucket": sagemaker.bucket, "job_name": "mine"}
        job |= {"on": "sagemaker", "spot": "true", "region": "us-east-1"}
        visit(page, app.link(dataset_size=300, **job))
        page.get_by_label("Access key ID", exact=True).fill("typed-key-identifier")
        page.get_by_label("Secret access key", exact=True).fill("sesame-sesame-sesame")
        press(page, "Start search")
        expect(state(page)).to_have_text("starting")
        expect(page.get_by_text("Starting", exact=True)).to_be_visible()
        (request,) = sagemaker.requests
        assert request["TrainingJobName"] == "mine" and request["EnableManagedSpotTraining"]
        press(page, "Stop")
        expect(state(page)).to_have_text("interrupted")
        assert sagemaker.jobs[0].describe()["TrainingJobStatus"] == "Stopped"
    homes = (tmp_path, Path(os.environ["XDG_CACHE_HOME"]) / "tuneyard/launches")
    written = b"".join(f.read_bytes() for home in homes for f in home.rglob("*") if f.is_file())
    assert b"sagemaker auto" in written and b"sesame" not in written + str(request).encode()
