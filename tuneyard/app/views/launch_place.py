"""The Launch form's machines: this one, a Ray cluster or SageMaker."""

import os

import streamlit as st

from tuneyard.app.offer import Offer
from tuneyard.app.settings import MORE, ON
from tuneyard.app.views.form import Form
from tuneyard.app.views.text import note
from tuneyard.launch.sagemaker.flags import SageMakerFlags
from tuneyard.launch.sagemaker.machines import OFFERED

_HERE, _RAY, _SAGEMAKER = "This machine", "Ray cluster", "SageMaker"


def machines(form: Form, offer: Offer) -> None:
    linked = _SAGEMAKER if form.given(ON) == "sagemaker" else _RAY if form.given("address") else ""
    view = form.view(ON, "Run on", [_HERE, _RAY, _SAGEMAKER], linked or _HERE)
    if view == _RAY and not form.text("address", "Ray address", "host:6379, or auto"):
        form.missing["address"] = "Give the cluster's address."
    elif view == _SAGEMAKER:
        _sagemaker(form)
    elif view == _HERE and os.environ.get("RAY_ADDRESS"):
        form.settings["address"] = "local"  # Or the variable would send it to a cluster.
    cpu, gpu, concurrency = st.columns(3)
    with cpu:
        form.text("cpu", "CPUs per trial", offer.space.flags.get("cpu", 1))
    with gpu:
        form.text("gpu", "GPUs per trial", offer.space.flags.get("gpu", "1 if there is one"))
    with concurrency:
        form.text("concurrency", "Trials at once", "All that fit")
    spans = view != _HERE and getattr(offer.trainable, "_spans_nodes", False)
    if spans and form.switch("distributed", "Distributed: each trial spans several nodes"):
        form.text("num_nodes", "Nodes per trial", "All that fit", width=220)


def _sagemaker(form: Form) -> None:
    form.settings[ON] = "sagemaker"
    left, right = st.columns(2)
    with left:
        if not form.text("role", "IAM role", "Its name or ARN"):
            form.missing["role"] = "Name the role that the job runs as."
    with right:
        form.text("bucket", "S3 bucket", "Holds the search")
    left, right = st.columns(2)
    with left:
        form.text("job_name", "Job name", "Made from the model's name")
    with right:
        form.text("region", "Region", "That of your AWS settings")
    left, right = st.columns(2)
    with left:
        usual = SageMakerFlags.model_fields["instance_type"].default
        form.choose("instance_type", "Instance type", list(OFFERED), usual, free=True)
    with right:
        form.text("instance_count", "Instances", 1)
    form.switch("spot", "Spot instances")
    keys = {
        "AWS_ACCESS_KEY_ID": "Access key ID",
        "AWS_SECRET_ACCESS_KEY": "Secret access key",
        "AWS_SESSION_TOKEN": "Session token",
    }
    for cell, (variable, label) in zip(st.columns(3), keys.items(), strict=True):
        with cell:
            form.secret(variable, label)
    note("Without keys, your usual AWS credentials are used.")
    if form.secrets.keys() & keys.keys():
        for variable in [*keys][:2]:
            if variable not in form.secrets:
                form.missing[variable] = "Give both the key's ID and its secret, or no keys."


def result(form: Form, offer: Offer) -> None:
    on_s3 = form.settings.get(ON) == "sagemaker"
    usual = "s3://<bucket>/tuneyard/<name>" if on_s3 else "results/<space>-<time>"
    form.text("output", "Search folder", usual)
    if getattr(offer.trainable, "_spans_nodes", False):  # A transformer, or a file not yet read.
        left, right = st.columns(2)
        with left:
            form.text("push", "Push the winner to the Hub", "owner/name; it will be private")
        with right:
            form.secret("HF_TOKEN", "Hub token")
    about = "Any other flag of the command line, as you would type it there."
    form.text(MORE, "More flags", "--keep 5 --reduction_factor 2", help=about)
