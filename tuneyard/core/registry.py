"""Every model family, sampler and scheduler, by name. Each is imported when it is first used."""

import pkgutil

from tuneyard.core.family import ModelFamily

FAMILIES = {
    "auto": "tuneyard.models.auto:AutoFamily",
    "writer": "tuneyard.models.transformer.family:WriterFamily",
    "keras": "tuneyard.models.keras.family:KerasFamily",
    "transformer": "tuneyard.models.transformer.family:TransformerFamily",
}
SAMPLERS = {
    "grid": "tuneyard.decisions.samplers:GridSampler",
    "random": "tuneyard.decisions.samplers:RandomSampler",
    "tpe": "tuneyard.decisions.tpe:TpeSampler",
    "bayes": "tuneyard.decisions.bayes:BayesSampler",
}
SCHEDULERS = {
    "grid": "tuneyard.decisions.schedulers:ToTheEnd",
    "random": "tuneyard.decisions.schedulers:ToTheEnd",
    "asha": "tuneyard.decisions.schedulers:Asha",
    "pbt": "tuneyard.decisions.pbt:Pbt",
}


def family_named(kind: str) -> ModelFamily | None:
    """None for the kinds of a user's own code, such as `plain`."""
    return pkgutil.resolve_name(FAMILIES[kind])() if kind in FAMILIES else None


def families() -> list[ModelFamily]:
    return [pkgutil.resolve_name(path)() for path in FAMILIES.values()]
