//! `report`, `compare`, `stat` and `live`, on traces whose true figures are known.

#[path = "../support/mod.rs"]
mod support;

mod breakdowns;
mod compare;
mod metrics;
mod page;
mod published;
mod scene;
mod totals;
