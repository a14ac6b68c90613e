import pandas as pd
import pytest

from analysis.sections import Section


def test_section_rejects_multiple_contents():
    with pytest.raises(ValueError, match="'Both' sets more than one"):
        Section("Both", table=pd.DataFrame(), picture="overlays")
