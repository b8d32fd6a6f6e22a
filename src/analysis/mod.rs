//! Rows to totals, metrics and comparisons.
