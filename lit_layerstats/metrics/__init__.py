"""The Metric base, the metrics, their functional twins and the snapshot."""
