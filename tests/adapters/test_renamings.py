"""Keys are renamed as transformers does it, although its rules are not asked about every key."""

from types import SimpleNamespace

import pytest

from spaces.adapters.renamings import renamed

loading = pytest.importorskip("transformers.core_model_loading")

_MODEL = SimpleNamespace(base_model_prefix="model")
_KEYS = [
    *(f"layers.{a}.experts.{b}.w{c}.weight" for a in (0, 10, 2) for b in range(120) for c in "12"),
    *(f"layers.{layer}.norm.gamma" for layer in range(12)),
    "head.weight",
]
_OWN = dict.fromkeys(["model.layers.2.experts.up", "model.layers.7.norm.weight"], True)


class _Shift(loading.WeightRenaming):
    def rename_source_key(self, key):
        return key.replace("experts.7.", "shared."), None


def _joining():
    return loading.WeightConverter("experts.*.w1.weight", "experts.up", [loading.MergeModulelist()])


@pytest.mark.parametrize(
    "rule",
    [
        loading.WeightRenaming("gamma", "weight"),
        loading.WeightRenaming(r"experts\.7\.", "shared."),
        loading.WeightRenaming(r"experts\.[5-9]\.", "shared."),
        loading.WeightRenaming(r"experts\.\d\d\.", "shared."),
        loading.WeightRenaming(r"experts\.(\d+)\.w2", r"down.\1"),
        _Shift("unused", "unused"),
    ],
)
def test_names_and_order_are_those_of_transformers(rule):
    wanted = [
        (key, *loading.rename_source_key(key, [rule], [_joining()], "model", _OWN))
        for key in sorted(_KEYS, key=loading.dot_natural_key)
    ]
    assert list(renamed(_MODEL, [rule, _joining()], _KEYS, _OWN)) == wanted


def test_the_rules_are_not_asked_about_each_expert(monkeypatch):
    calls, rename = [], loading.rename_source_key
    monkeypatch.setattr(loading, "rename_source_key", lambda *a: calls.append(a) or rename(*a))
    keys = [key for key in _KEYS if ".w1." in key]
    assert len(list(renamed(_MODEL, [_joining()], keys, _OWN))) == len(keys) > 10 * len(calls)
