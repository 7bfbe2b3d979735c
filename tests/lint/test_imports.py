from tests.lint.imports import file_cycles, needless_deferrals

MODULES = {
    "__init__": "",
    "heavy": "import torch",
    "light": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import torch",
    "direct": "def f():\n    import torch",
    "indirect": "async def f():\n    from . import heavy",
    "quick_library": "class C:\n    def f(self):\n        import json",
    "quick_module": "def f():\n    from .light import TYPE_CHECKING\n    from .direct import f",
    "too_late": "from . import heavy\ndef f():\n    import torch",
}


def test_only_an_import_that_puts_off_a_slow_library_may_be_in_a_function(tmp_path, monkeypatch):
    (tmp_path / "sample").mkdir()
    for name, source in MODULES.items():
        (tmp_path / "sample" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert [fault.partition(":")[0] for fault in needless_deferrals(["sample"])] == [
        "sample.quick_library, line 3",
        "sample.quick_module, line 2",
        "sample.quick_module, line 3",
        "sample.too_late, line 3",
    ]


def test_a_package_and_its_own_module_may_not_import_each_other(tmp_path, monkeypatch):
    (tmp_path / "ring").mkdir()
    (tmp_path / "ring/__init__.py").write_text("from . import inner\nX = 1")
    (tmp_path / "ring/inner.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert file_cycles(["ring"]) == []
    (tmp_path / "ring/inner.py").write_text("from . import X")
    assert file_cycles(["ring"]) == ["these import each other: ring, ring.inner"]
