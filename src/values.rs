//! A trace as flat rows of one value each.
