"""The public API is typed and documented, and refuses a setting that it can't honour."""

import inspect
from dataclasses import fields
from functools import cached_property
from typing import Any, is_typeddict

import pytest
import torch

import forelens as fl
from forelens import settings
from forelens.errors import LensError, SettingsError
from forelens.lenses.jacobian import JacobianLens
from tests.support.tiny_models import tiny_model


def public_things():
    for name in fl.__all__:
        yield name, (thing := getattr(fl, name))
        for part, member in vars(thing).items() if inspect.isclass(thing) else ():
            member = getattr(member, "fget", getattr(member, "__func__", member))
            member = member.func if isinstance(member, cached_property) else member
            if inspect.isfunction(member) and not part.startswith("_"):
                yield f"{name}.{part}", member


def test_every_public_name_is_documented_and_typed():
    faults = []
    for name, thing in public_things():
        if not thing.__doc__ or thing.__doc__.startswith(f"{name}("):  # As dataclasses make up.
            faults.append(f"{name} has no docstring")
        for each in inspect.signature(thing).parameters.values() if name not in NOT_CALLED else ():
            untyped = each.annotation in (Any, each.empty) and each.name not in ("self", "cls")
            if untyped or type(each.default) is object:
                faults.append(f"{name}: {each}")
    assert faults == []


NOT_CALLED = ("ForelensError", "Lens", "Model", "FittedLens.fit")


def test_each_group_of_settings_has_the_studys_types():
    types = {field.name: field.type.__origin__ for field in fields(fl.Study)}
    groups = [each for each in vars(settings).values() if is_typeddict(each)]
    assert groups
    for group in groups:
        for name, kind in group.__annotations__.items():
            assert getattr(kind, "__forward_arg__", kind) == getattr(
                types[name], "__forward_arg__", types[name]
            )


def test_a_new_setting_is_fixed_on_resume_unless_it_says_otherwise():
    assert settings.Setting("Its help.", settings.TEXT).on_resume == "fixed"
    rules = {name: each.on_resume for name, (each, _) in settings.settings_of(fl.Study).items()}
    assert rules.keys() == fl.Study().to_dict().keys()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"limit": 1}, "generate has no use for limit"),
        ({"ray": "local"}, "generate has no use for ray"),
        ({"samples": 0}, "samples must be a whole number of at least 1, not 0"),
        ({"dtype": "bfloat16"}, "already loaded, with dtype: float32"),
        ({"device": "mps"}, "already loaded, with device: cpu"),
        ({"markers": ("<a>", "</a>")}, "already loaded, with markers: None"),
    ],
)
def test_a_setting_that_cant_be_honoured_is_refused(setting, message):
    with pytest.raises(SettingsError, match=message):
        fl.generate(tiny_model(), ["Why?"], **setting)


def test_a_run_records_the_markers_that_it_used(model_folder, tmp_path):
    markers, small = ("<a>", "</a>"), {"lenses": "logit", "limit": 1, "max_new_tokens": 2}
    with pytest.raises(SettingsError, match="already loaded, with markers"):
        fl.run(fl.Study(markers=markers, **small), tmp_path, model=fl.load_model(model_folder))
    model = fl.load_model(model_folder, markers=markers)
    assert fl.run(fl.Study(**small), tmp_path, model=model).study.markers == markers


@pytest.mark.parametrize("kind", ["sparse", "files", "../lens", ""])
def test_a_lens_of_an_unknown_kind_is_refused(kind, tmp_path):
    lens = JacobianLens({0: torch.eye(2)})
    lens.kind = kind
    fl.save_lens(lens, tmp_path / "lens.safetensors")
    with pytest.raises(LensError, match="which this version of forelens doesn't know"):
        fl.load_lens(tmp_path / "lens.safetensors")
