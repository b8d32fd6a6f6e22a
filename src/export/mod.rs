//! Rows to files for other tools.
