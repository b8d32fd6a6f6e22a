//! The report as one page that needs no network and runs no script.

use minijinja::{Environment, context};

use super::findings;
use super::grid::Grid;
use super::tables::{self, Tables};
use crate::analysis::summary::Summary;
use crate::analysis::timeline::Timeline;
use crate::error::{Context, Result};

pub fn page(summary: &Summary, _timeline: &Timeline) -> Result<String> {
    let Tables { gauges, totals, breakdowns } = Tables::of(summary);
    let grids: Vec<Grid> = [totals].into_iter().chain(breakdowns).chain(gauges).collect();
    let values = context! { heading => tables::heading(summary), findings => findings::standing_out(summary), grids };
    // The name's ending turns escaping on.
    Environment::new().render_named_str("page.html", include_str!("page.html"), values).context("cannot make the page")
}
