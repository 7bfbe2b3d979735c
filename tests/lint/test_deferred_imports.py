from tests.lint.deferred_imports import needless_deferrals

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
