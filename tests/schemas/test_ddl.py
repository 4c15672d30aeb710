import pytest

from beam_llm import ConfigurationError
from beam_llm.schemas.spark import from_ddl


@pytest.mark.parametrize("opening", ["struct<k: ", "array<", "map<string, "])
def test_endless_nesting_is_refused(opening):
    with pytest.raises(ConfigurationError, match="nested too deeply"):
        from_ddl("a " + opening * 5000)
