"""The examples in the pages on the API run as written."""

import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")
@pytest.mark.parametrize(("page", "printed"), [("api.md", "top "), ("batch.md", "y[5] is inf")])
def test_the_examples_run(page, printed, capsys):
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert printed in capsys.readouterr().out
