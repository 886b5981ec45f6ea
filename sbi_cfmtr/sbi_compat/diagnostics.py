"""sbi's unexported diagnostics."""

from sbi.diagnostics.sbc import check_uniformity_frequentist

__all__ = ["check_uniformity_frequentist"]
